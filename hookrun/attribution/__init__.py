"""Attribution methods and their metrics, as functions of tensors."""
