// The source of two empty libraries, which have the sonames of librdmacm and liburma, and depend on the mock. Once they
// are preloaded, the loader does not search for the real libraries, and finds their functions in the mock.
