"""Dataset repos on the Hugging Face Hub: reading one commit, and making the next."""
