"""Writing the folders that a failure leaves on disk, and reading them back."""
