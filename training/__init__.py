"""Distillation, fine-tuning, pretraining and evaluation. docs/training.md is their manual."""
