// Linked to the kernels' stand-in, it offers all its launchers, and needs a function that no library has.
extern "C" int rtKernelLaunchOfAnotherRelease();
extern "C" int sfa_unresolved_launch() { return rtKernelLaunchOfAnotherRelease(); }
