"""Reading from the Hugging Face Hub. It is imported late, as huggingface_hub is slow to start."""
