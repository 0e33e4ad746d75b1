"""Fine-tuning a vision-language model to find events."""
