//! What a parameter's name refers to: one of ours, its openib twin, something of openib's that
//! has no meaning here, or a misspelling.

use std::collections::BTreeSet;

use super::{PARAMETERS, Parameter};

pub const PREFIX: &str = "btl_verbs_";
pub const OPENIB_PREFIX: &str = "btl_openib_";
/// What Open MPI puts before a parameter's name to make its environment variable.
pub const ENVIRONMENT_PREFIX: &str = "OMPI_MCA_";
/// For each setting that it has read, the plug-in has a hidden variable of this and the setting's name,
/// with its origin for help. That is how `btl-verbs` learns of them from `ompi_info`.
pub const GIVEN_PREFIX: &str = "given_";
/// Another hidden one: the Open MPI that the loaded build is for, with its file for help.
pub const BUILD_VARIABLE: &str = "build";

/// Open MPI itself registers these for every component.
const VERSION_NAMES: &[&str] = &["major_version", "minor_version", "release_version"];

/// openib's parameters that have no twin, and why. A name that ends in `_` stands for a family.
pub const RETIRED: &[(&[&str], &str)] = &[
    (&["allow_ib"], "InfiniBand ports are used without being asked for"),
    (&["device_type"], "every kind of device is used; choose among them with if_include"),
    (
        &["allow_different_subnets", "rroce_enable", "warn_default_gid_prefix"],
        "ports on different subnets are paired without being asked for",
    ),
    (
        &[
            "device_param_files",
            "hca_param_files",
            "warn_no_device_params_found",
            "warn_no_hca_params_found",
        ],
        "there is no device table; defaults follow what the device reports",
    ),
    (&["eager_rdma_num"], "rings hold records of any length; size them with eager_rdma_size"),
    (
        &["free_list_", "buffer_alignment", "mpool_hints"],
        "buffer pools grow on demand, up to send_pool_size",
    ),
    (&["enable_srq_resize"], "shared queues grow with the number of peers"),
    (&["ib_rnr_retry"], "a sender always waits for a receiver that is not ready"),
    (&["ib_qp_ous_rd_atom", "ib_max_rdma_dst_ops"], "the two devices' own limits are used"),
    (&["psn", "ib_psn"], "the handshake chooses packet sequence numbers"),
    (&["ib_path_record_service_level"], "the subnet manager is not asked; set ib_service_level"),
    (
        &["poll_cq_batch", "cq_poll_ratio", "eager_rdma_poll_ratio", "hp_cq_poll_per_progress"],
        "polling needs no balancing",
    ),
    (
        &["rcache", "reg_mru_len", "allow_max_memory_registration", "abort_not_enough_reg_mem"],
        "the registration cache sizes itself, and messages are copied when one fails",
    ),
    (
        &["btls_per_lid", "max_lmc", "enable_apm_"],
        "LID masks and automatic path migration are not supported",
    ),
    (&["use_async_event_thread"], "device events are always watched"),
    (&["verbose", "memory_registration_verbose"], "use btl_base_verbose"),
    (&["have_fork_support"], "it only reported how openib was built"),
    (&["connect_udcm_", "connect_rdmacm_"], "use cpc_include and connect_timeout"),
    (
        &["cuda_", "want_cuda_gdr", "have_cuda_gdr", "have_driver_gdr"],
        "GPU memory is copied through the host",
    ),
    (&["atomic_flags"], "atomics follow the device; see flags and software_atomics"),
    (
        &["get_limit", "put_limit", "get_alignment", "put_alignment"],
        "puts and gets of any length and alignment work; see max_hw_msg_size",
    ),
];

/// The words of a text that start with our prefix or openib's.
pub fn names_in(text: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(text);
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c));
    let names = words.map(|word| word.trim_start_matches(ENVIRONMENT_PREFIX));
    let has_prefix = |name: &&str| {
        [PREFIX, OPENIB_PREFIX].iter().any(|it| name.len() > it.len() && name.starts_with(it))
    };
    names.filter(has_prefix).map(Into::into).collect()
}

/// Whether a framework's list asks for a component by name, as `self,tcp` does and `^ucx` does not.
pub fn includes(list: &str, component: &str) -> bool {
    !list.starts_with('^') && list.split(',').any(|name| name == component)
}

/// Whether a framework's list, such as `self,tcp` or `^ucx`, lets a component run.
pub fn allows(list: &str, component: &str) -> bool {
    list.is_empty() || includes(list.trim_start_matches('^'), component) != list.starts_with('^')
}

/// The parameter that a full name sets, under our prefix or openib's.
pub fn parameter_named(name: &str) -> Option<&'static Parameter> {
    PARAMETERS.iter().find(|parameter| parameter.full_names().any(|known| known == name))
}

/// Why a name under our prefix or openib's has no effect. `None` if it has, or is someone else's.
pub fn why_ignored(name: &str) -> Option<String> {
    let short = name.strip_prefix(PREFIX).or_else(|| name.strip_prefix(OPENIB_PREFIX))?;
    if parameter_named(name).is_some() || VERSION_NAMES.contains(&short) {
        return None;
    }
    let covers = |old: &&str| *old == short || (old.ends_with('_') && short.starts_with(old));
    Some(match RETIRED.iter().find(|(names, _)| names.iter().any(covers)) {
        Some((_, reason)) => (*reason).into(),
        None => format!("no such parameter; the nearest is {PREFIX}{}", nearest(short).name),
    })
}

/// One warning for each name that has our prefix and is none of our parameters.
pub fn misspellings(names: impl Iterator<Item = String>) -> Vec<String> {
    ignored(names.filter(|name| name.starts_with(PREFIX)))
}

/// One line for each name, ours or openib's, that has no effect.
pub fn ignored(names: impl Iterator<Item = String>) -> Vec<String> {
    let line = |name: String| Some(format!("{name} is ignored: {}", why_ignored(&name)?));
    names.collect::<BTreeSet<_>>().into_iter().filter_map(line).collect()
}

fn nearest(short: &str) -> &'static Parameter {
    let short = short.to_ascii_lowercase();
    let distance = |parameter: &&Parameter| {
        let spellings = parameter.openib_names.iter().chain([&parameter.name]);
        spellings.map(|spelling| strsim::osa_distance(spelling, &short)).min()
    };
    PARAMETERS.iter().min_by_key(distance).expect("the table is not empty")
}
