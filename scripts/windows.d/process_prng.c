// Rust's standard library imports this from bcryptprimitives.dll, which Wine 8.0 does not have.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *buffer, SIZE_T size) {
    return size <= MAXDWORD && RtlGenRandom(buffer, (ULONG)size);
}
