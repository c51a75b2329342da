"""The photo model: a second small video model, unlike the toy model on purpose."""
