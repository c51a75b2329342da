"""The scripts in web/, in a real browser against a real server. The tests share one page, as loading it is slow."""
