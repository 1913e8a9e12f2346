"""The Hugging Face Hub and its cache. Every request goes through `once` or `patiently`, in `requests.py`."""
