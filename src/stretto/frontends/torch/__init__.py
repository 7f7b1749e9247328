"""The PyTorch front end, built on `torch.export`."""
