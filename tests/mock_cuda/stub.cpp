// Linked into the driver, this makes it the toolkit's link stub, which answers 34 to everything.

extern "C" __attribute__((visibility("hidden"))) void mock_stub_marker() {}
