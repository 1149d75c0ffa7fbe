"""From a call's arguments to its constants, its sizes and its variant."""
