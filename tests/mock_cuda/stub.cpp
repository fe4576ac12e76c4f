// Linking this into the mock driver makes it behave as the toolkit's link stub, which returns error 34 from every call.

extern "C" __attribute__((visibility("hidden"))) void mock_stub_marker() {}
