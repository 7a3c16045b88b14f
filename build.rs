//! Finds Open MPI's internal headers, then joins Rust and `c_glue/` in both directions.

use std::path::{Path, PathBuf};
use std::process::{Command, exit};
use std::{env, fs};

const SERIES: [&str; 3] = ["4.1.", "5.0.", "6.0."];
const BTL_HEADER: &str = "opal/mca/btl/btl.h";
const OPAQUE: &str = "opal_(free_list_item|proc|bitmap)_t|mca_(rcache|mpool)_base_module_t";
const GLUE: [&str; 5] = ["glue", "layouts", "memory", "ob1", "windows"];
const OFFERED: &str = "src/ompi/offered.rs";

/// The options of Open MPI's configure that change a structure, and how `ompi_info` reports each.
const LAYOUT_OPTIONS: [(&str, &str); 4] = [
    ("OPAL_ENABLE_DEBUG", "option:debug:yes"),
    ("OPAL_ENABLE_HETEROGENEOUS_SUPPORT", "options:heterogeneous:yes"),
    ("OPAL_CUDA_SUPPORT", WITH_CUDA),
    ("OPAL_CUDA_GDR_SUPPORT", WITH_CUDA),
];
const WITH_CUDA: &str = "mca:opal:base:param:opal_built_with_cuda_support:value:true";

fn main() {
    if let Err(message) = build() {
        message.lines().for_each(|line| println!("cargo::error={line}"));
        exit(1);
    }
}

fn build() -> Result<(), String> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for path in ["c_glue", "cbindgen.toml", OFFERED] {
        println!("cargo::rerun-if-changed={path}");
    }
    check_rdma_core()?;
    let version = open_mpi_version()?;
    println!("cargo::rustc-env=OPEN_MPI_VERSION={version}");
    println!("cargo::rustc-env=OPEN_MPI_LIBDIRS={}", ask_mpicc("--showme:libdirs")?.trim());
    println!("cargo::rustc-check-cfg=cfg(open_mpi_4)");
    if version.starts_with("4.") {
        println!("cargo::rustc-cfg=open_mpi_4");
    }
    let mut flags = vec!["-Ic_glue".into(), format!("-I{}", out.display())];
    flags.extend(match setting("OMPI_SOURCE") {
        Some(source) => flags_for_source(Path::new(&source), &version)?,
        None => flags_for_installed_headers(&version)?,
    });

    let config = cbindgen::Config::from_file("cbindgen.toml")?;
    let offered = cbindgen::Builder::new().with_config(config).with_src(OFFERED).generate();
    offered.map_err(|error| error.to_string())?.write_to_file(out.join("offered.h"));
    bind(&flags, &out.join("glue.rs"))?;
    let mut glue = cc::Build::new();
    glue.files(GLUE.map(|name| format!("c_glue/{name}.c")));
    glue.std("gnu11").flag("-fvisibility=hidden").flags(&flags);
    // An undeclared function is taken to return an int, which cuts a pointer in half.
    glue.flag("-Werror=implicit-function-declaration").flag("-Werror=int-conversion");
    glue.flag("-Werror=incompatible-pointer-types");
    glue.try_compile("glue").map_err(|error| error.to_string())?;

    // Open MPI's functions are bound on first use, so that the wrong Open MPI can load the plug-in
    // and be told so. It is never unloaded, since threads may hold its destructors.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,lazy,-z,nodelete");
    Ok(())
}

/// The third number of libibverbs' version is rdma-core's. 36 brought `ibv_query_qp_data_in_order`.
fn check_rdma_core() -> Result<(), String> {
    let found =
        pkg_config::Config::new().cargo_metadata(false).env_metadata(false).probe("libibverbs");
    let version = found.map_err(|error| error.to_string())?.version;
    match version.split('.').nth(2).and_then(|release| release.parse::<u32>().ok()) {
        Some(release @ ..36) => {
            Err(format!("btl-verbs needs rdma-core 36 or later, and this is rdma-core {release}."))
        }
        _ => Ok(()),
    }
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn mpicc() -> PathBuf {
    setting("MPICC").unwrap_or_else(|| "mpicc".into()).into()
}

fn ask(tool: &Path, question: &[&str], advice: &str) -> Result<String, String> {
    let name = tool.display();
    let output = Command::new(tool).args(question).output();
    let output = output.map_err(|error| format!("Cannot run {name}: {error}. {advice}"))?;
    if !output.status.success() {
        let question = question.join(" ");
        return Err(format!("{name} does not answer {question} as Open MPI's does. {advice}"));
    }
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

fn ask_mpicc(question: &str) -> Result<String, String> {
    ask(&mpicc(), &[question], "Install Open MPI's development files, or set MPICC to its mpicc.")
}

fn open_mpi_version() -> Result<String, String> {
    let answer = ask_mpicc("--showme:version")?;
    let version =
        answer.split_once("Open MPI ").and_then(|(_, rest)| rest.split_whitespace().next());
    let version = version.ok_or_else(|| format!("No Open MPI version in {answer:?}."))?;
    if !SERIES.iter().any(|series| version.starts_with(series)) {
        return Err(format!(
            "Open MPI {version} is not supported: btl-verbs builds for 4.1, 5.0 and 6.0. \
             Set MPICC to the mpicc of one of those."
        ));
    }
    Ok(version.into())
}

fn include(directory: impl AsRef<Path>) -> String {
    format!("-isystem{}", directory.as_ref().display())
}

fn flags_for_installed_headers(version: &str) -> Result<Vec<String>, String> {
    let mut directories = Vec::new();
    for directory in ask_mpicc("--showme:incdirs")?.split_whitespace().map(PathBuf::from) {
        directories.extend([directory.join("openmpi"), directory]);
    }
    let Some(root) = directories.iter().find(|directory| directory.join(BTL_HEADER).exists())
    else {
        return Err(format!(
            "Open MPI {version} was installed without its internal headers.\n\
             Unpack the source of Open MPI {version}, and add OMPI_SOURCE=DIR to the make command."
        ));
    };
    println!("cargo::rerun-if-changed={}", root.join(BTL_HEADER).display());
    // The internal headers of 5.0 include PMIx's, which a distribution may keep elsewhere.
    let pmix = pkg_config::Config::new().cargo_metadata(false).probe("pmix");
    directories.extend(pmix.into_iter().flat_map(|library| library.include_paths));
    // Moving a standard directory forward would break the compiler's own headers.
    directories.retain(|directory| directory != Path::new("/usr/include"));
    Ok(directories.iter().map(include).collect())
}

/// The source is only read. Whether it was configured, and how, makes no difference:
/// `c_glue/from_source` stands in for what configure writes.
fn flags_for_source(source: &Path, version: &str) -> Result<Vec<String>, String> {
    let numbers = source_version(source, version)?;
    let found = numbers.join(".");
    if !version.starts_with(&format!("{}.{}.", numbers[0], numbers[1])) {
        return Err(format!(
            "OMPI_SOURCE holds Open MPI {found}, but {} is of Open MPI {version}.\n\
             Unpack the source of Open MPI {version}, or set MPICC.",
            mpicc().display()
        ));
    }
    if found != version {
        println!("cargo::warning=Using the headers of Open MPI {found} for Open MPI {version}.");
    }
    let mut flags = vec![include("c_glue/from_source"), include(source)];
    flags.extend(
        ["opal/include", "ompi/include", "3rd-party/openpmix/include"]
            .map(|it| include(source.join(it))),
    );
    for (part, number) in ["MAJOR", "MINOR", "RELEASE"].iter().zip(&numbers) {
        flags.push(format!("-DOPAL_{part}_VERSION={number}"));
    }
    flags.extend(flags_for_layout_options(version)?);
    Ok(flags)
}

/// Major, minor and release.
fn source_version(source: &Path, wanted: &str) -> Result<Vec<String>, String> {
    let file = source.join("VERSION");
    println!("cargo::rerun-if-changed={}", file.display());
    let text = fs::read_to_string(file).unwrap_or_default();
    let value = |key| text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().into()));
    let numbers: Option<_> = ["major=", "minor=", "release="].into_iter().map(value).collect();
    numbers.filter(|_| source.join(BTL_HEADER).exists()).ok_or_else(|| {
        format!(
            "OMPI_SOURCE={} is not a source of Open MPI.\n\
             Unpack that of Open MPI {wanted}, and name the directory that holds VERSION and opal/.",
            source.display()
        )
    })
}

fn flags_for_layout_options(version: &str) -> Result<Vec<String>, String> {
    let ompi_info = mpicc().with_file_name("ompi_info");
    let advice = format!("Set MPICC to the mpicc that is beside Open MPI {version}'s ompi_info.");
    let report = ask(&ompi_info, &["--all", "--parsable"], &advice)?;
    let says = |wanted: &str| report.lines().any(|line| line == wanted);
    if !says(&format!("ompi:version:full:{version}")) {
        return Err(format!("{} is of another Open MPI. {advice}", ompi_info.display()));
    }
    let define = |(name, line)| format!("-D{name}={}", u8::from(says(line)));
    Ok(LAYOUT_OPTIONS.map(define).into())
}

fn bind(flags: &[String], to: &Path) -> Result<(), String> {
    let bindings = bindgen::Builder::default()
        .header("c_glue/glue.h")
        .clang_args(flags)
        // Open MPI 5.0 names this type, which libclang lacks before 15. Nothing bound uses it.
        .clang_arg("-D_Float16=short")
        .allowlist_function("glue_.*")
        .allowlist_type("mca_btl_base_(component|module|descriptor|receive_descriptor)_t")
        .allowlist_type(OPAQUE)
        .allowlist_var(
            "(GLUE|MCA_BTL|MCA_RCACHE_ACCESS)_.*|glue_(triggers|uses_threads)|OPAL_(SUCCESS|ERROR|ERR_.*)",
        )
        .blocklist_type("Glue[A-Z].*")
        .opaque_type(OPAQUE)
        .prepend_enum_name(false)
        .derive_debug(false)
        .generate_comments(false)
        .generate()
        .map_err(|error| format!("Open MPI's headers cannot be read: {error}"))?;
    bindings.write_to_file(to).map_err(|error| error.to_string())
}
