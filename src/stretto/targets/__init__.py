"""What a part of a model can run on."""
