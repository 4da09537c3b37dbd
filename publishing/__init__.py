"""Publishing models, Sunstone heads and kernels on the Hugging Face Hub."""
