"""From a plan and a binding to launches on the driver's streams."""
