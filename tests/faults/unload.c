/* Loads the library that argv[1] names, starts an engine, and unloads it while its thread runs. */
#include <dlfcn.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : 0, *engine;
    int (*create)(void **) = library ? (int (*)(void **))dlsym(library, "clferry_create") : 0;
    if (!create || create(&engine) != 0) {
        return 2;
    }
    dlclose(library);
    usleep(50000);
    return dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD) ? 0 : 1;
}
