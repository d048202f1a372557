// libmpich.so.12, which is Debian's name for MPICH. It defines nothing, and needs libmpi.so.12.
