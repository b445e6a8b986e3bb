//! With the feature `mpi`, compiles the table of MPI's functions against the MPI that the crate `mpi` uses.

fn main() {
    println!("cargo::rerun-if-changed=libclferry_mpi");
    println!("cargo::rerun-if-env-changed=MPICC");
    #[cfg(feature = "mpi")]
    {
        let library =
            build_probe_mpi::probe().expect("the feature `mpi` needs an MPI with `mpicc`");
        let mut build = cc::Build::new();
        if let Some(mpicc) = library.mpicc {
            build.compiler(mpicc);
        }
        build
            .includes(library.include_paths)
            .file("libclferry_mpi/backend.c")
            .compile("clferry_backend");
    }
}
