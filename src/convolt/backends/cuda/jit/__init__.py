"""From a kernel and its arguments to a launch: the compiler and its cache, the driver, and the runner."""
