"""Text extraction from PDF, Office, HTML and Jupyter files. Each library is imported when its format is met."""
