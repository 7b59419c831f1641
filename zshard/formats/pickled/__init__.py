"""Pickles, and the files of torch.save."""
