from pathlib import Path

from spack.package import EnvironmentModifications, Executable, Prefix, Spec
from spack.package import depends_on, license, version
from spack_repo.builtin.build_systems.generic import Package


class BtlVerbs(Package):
    """An RDMA transport for Open MPI on plain verbs: RoCE, iWARP and InfiniBand."""

    # The checkout that holds this recipe.
    git = Path(__file__).resolve().parents[5].as_uri()

    license("BSD-3-Clause")

    version("main", branch="main")

    depends_on("c", type="build")
    depends_on("llvm+clang", type="build")
    depends_on("pkgconfig", type="build")
    depends_on("rust@1.95:", type="build")
    depends_on("openmpi@4.1,5.0,6.0")
    depends_on("rdma-core@36:")

    def setup_build_environment(self, env: EnvironmentModifications) -> None:
        env.set("MPICC", self.spec["openmpi"].prefix.bin.mpicc)
        env.set("LIBCLANG_PATH", self.spec["llvm"].prefix.lib)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        open_mpi = spec["openmpi"]
        build = Executable("cargo")
        build.add_default_arg("build", "--locked", "--release")
        directories = Executable(open_mpi.prefix.bin.mpicc)("--showme:incdirs", output=str)
        if any(any(Path(it).glob("**/opal/mca/btl/btl.h")) for it in directories.split()):
            build()
        else:
            # Spack installs Open MPI without its internal headers, so its source stands in.
            # do_stage() would fetch nothing for an external one. Later stages are patches.
            with next(iter(open_mpi.package.stage)) as stage:
                stage.fetch()
                stage.check()
                stage.expand_archive()
                build(extra_env={"OMPI_SOURCE": stage.source_path})
        variables = {"BUILT": "target/release", "PREFIX": str(prefix)}
        Executable("packaging/install.sh")("add", extra_env=variables)

    def setup_run_environment(self, env: EnvironmentModifications) -> None:
        # The installed module file has the variables that this Open MPI needs.
        for module in Path(self.prefix, "share/modulefiles/btl-verbs").glob("*"):
            for line in module.read_text().splitlines():
                if line.startswith("setenv "):
                    _, name, value = line.split(" ", 2)
                    env.set(name, value.strip('"'))
