"""Times wgtensor beside the libraries that a user might pick instead."""
