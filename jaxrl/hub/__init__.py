"""Reading and writing folders in the Hugging Face format."""
