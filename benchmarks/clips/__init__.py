"""Clip quality: PSNR against the dense clip, on the toy model and the photo model."""
