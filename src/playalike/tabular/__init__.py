"""The count-based model family, and optimization in finite MDPs."""
