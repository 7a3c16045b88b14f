//! Every parameter, declared once: its name, help, default, openib twins and meaning.

use super::names::{OPENIB_PREFIX, PREFIX};
use super::sizes::{MIN_SEND_SIZE, Sizes};
use super::value::{self, Expected, bytes, interval, switch, timeout, tristate, unless, whole};
use super::{Settings, parse_receive_queues};
use crate::protocol::config::{
    EagerRdma, MESSAGE_BYTES_RANGE, MIN_CONNECTIONS, QueueSpec, RING_BYTES_RANGE,
};
use crate::protocol::wire::modex::Method;
use crate::verbs::{ATOMICS_QUIRK, Filter, INLINE_QUIRK, QUIRKS};

pub struct Parameter {
    /// Without the `btl_verbs_` prefix.
    pub name: &'static str,
    pub help: &'static str,
    /// "auto" or empty where it depends on something else.
    pub default: &'static str,
    /// The MPI_T level, from 1 to 9. Plain `ompi_info` shows only level 1.
    pub level: u8,
    /// The twins, without the `btl_openib_` prefix. The first that is set counts.
    pub openib_names: &'static [&'static str],
    pub(super) apply: fn(&mut Draft, &str) -> Result<(), Expected>,
}

impl Parameter {
    /// Every name that sets this parameter, in order of precedence.
    pub fn full_names(&self) -> impl Iterator<Item = String> {
        let twins = self.openib_names.iter().map(|name| format!("{OPENIB_PREFIX}{name}"));
        [format!("{PREFIX}{}", self.name)].into_iter().chain(twins)
    }

    /// The parameter that may not be set together with this one.
    pub fn rival(&self) -> Option<&'static str> {
        RIVALS
            .iter()
            .find(|pair| pair.contains(&self.name))?
            .iter()
            .copied()
            .find(|name| *name != self.name)
    }
}

/// Settings while they are being read, before the sizes are made to agree.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Draft {
    pub settings: Settings,
    pub sizes: Sizes,
}

/// Pairs of which only one may be set.
pub(super) const RIVALS: &[[&str; 2]] = &[
    ["if_include", "if_exclude"],
    ["ipaddr_include", "ipaddr_exclude"],
    ["cpc_include", "cpc_exclude"],
];

const MAX_MESSAGE_BYTES: usize = *MESSAGE_BYTES_RANGE.end();
const MAX_RDMA_BYTES: usize = 1 << 31;
const MAX_SIZE: usize = 1 << 40;
const METHODS: [Method; 2] = [Method::Rdmacm, Method::Udcm];

macro_rules! parameters {
    ($(
        $(#[doc = $help:literal])+
        $name:ident = $default:literal, level $level:literal, openib [$($twin:ident),*],
        $apply:expr;
    )*) => {
        pub const PARAMETERS: &[Parameter] = &[$(Parameter {
            name: stringify!($name),
            help: concat!($($help),+).trim_ascii(),
            default: $default,
            level: $level,
            openib_names: &[$(stringify!($twin)),*],
            apply: $apply,
        }),*];
    };
}

/// Makes an `apply` that stores an expression of the text in a field of the draft.
macro_rules! set {
    ($($field:ident).+, |$text:ident| $value:expr) => {
        |draft, $text| {
            draft.$($field).+ = $value;
            Ok(())
        }
    };
}

parameters! {
    /// End the job, with the reason, if a rank has no usable RDMA port or cannot reach a peer
    /// over one, instead of falling back to TCP.
    require = "0", level 1, openib [],
    set!(settings.require, |text| switch(text)?);

    /// Print each rank's ports, pinned memory and counters at finalize.
    summary = "0", level 1, openib [],
    set!(settings.summary, |text| switch(text)?);

    /// Seconds without progress after which a rank prints its connections, credits and queued
    /// work. 0 turns it off.
    stall_report = "0", level 1, openib [],
    set!(settings.stall_report, |text| interval(text)?);

    /// Use only these devices (mlx5_0), ports (mlx5_0:1) or network devices (eth2), separated by
    /// commas.
    if_include = "", level 1, openib [if_include],
    set!(settings.ports.interfaces, |text| Filter::Include(value::interfaces(text)?));

    /// Use every port but these, named as in if_include.
    if_exclude = "", level 1, openib [if_exclude],
    set!(settings.ports.interfaces, |text| Filter::Exclude(value::interfaces(text)?));

    /// Use only addresses in these subnets, such as 10.1.0.0/16, separated by commas.
    ipaddr_include = "", level 1, openib [ipaddr_include],
    set!(settings.ports.subnets, |text| Filter::Include(value::subnets(text)?));

    /// Use no address in these subnets.
    ipaddr_exclude = "", level 1, openib [ipaddr_exclude],
    set!(settings.ports.subnets, |text| Filter::Exclude(value::subnets(text)?));

    /// Warn when if_include or if_exclude names something that the host does not have.
    warn_nonexistent_if = "1", level 3, openib [warn_nonexistent_if],
    set!(settings.warn_nonexistent_if, |text| switch(text)?);

    /// The most ports that one process uses. -1 sets no limit.
    max_btls = "-1", level 2, openib [max_btls],
    set!(settings.ports.max_ports, |text| unless(text, "-1", |text| whole(text, 1..=255))?);

    /// Use ports on other NUMA nodes as readily as those near the process.
    ignore_locality = "0", level 4, openib [ignore_locality],
    set!(settings.ports.ignore_locality, |text| switch(text)?);

    /// The entry of the port's GID table to use. By default each process picks one by its type
    /// and address.
    gid_index = "auto", level 1, openib [gid_index],
    set!(settings.ports.gid_index, |text| unless(text, "-1", |text| whole(text, 0..=255))?);

    /// The InfiniBand partition key, such as 0x8108. 0 takes the port's first partition.
    pkey = "0", level 1, openib [pkey, ib_pkey_val],
    set!(settings.ports.pkey, |text| Some(whole(text, 0..=u16::MAX)?).filter(|key| *key != 0));

    /// A ceiling on the path MTU: 256, 512, 1024, 2048 or 4096 bytes, or their codes 1 to 5. By
    /// default a connection takes the smaller MTU of its two ports, and with RoCE one that fits
    /// their network devices.
    mtu = "auto", level 1, openib [mtu, ib_mtu],
    set!(settings.ports.mtu_bytes, |text| unless(text, "0", value::mtu_bytes)?);

    /// The service level, from 0 to 15. On a VLAN with RoCE it selects the priority. Intel
    /// adapters ignore it, and go by traffic_class.
    ib_service_level = "auto", level 2, openib [ib_service_level],
    set!(settings.ports.service_level, |text| Some(whole(text, 0..=15)?));

    /// The traffic class, from 0 to 255. With RoCE v2 this is the IP header's whole byte: DSCP
    /// times 4, plus the ECN bits.
    traffic_class = "auto", level 1, openib [],
    set!(settings.ports.traffic_class, |text| Some(whole(text, 0..=255)?));

    /// An exponent from 0 to 31: a packet is sent again after 4.096 microseconds times 2 to this
    /// power. 18 is about a second, and 0 waits for ever. Intel adapters ignore it.
    ib_timeout = "18", level 3, openib [ib_timeout],
    set!(settings.ports.timeout_exponent, |text| whole(text, 0..=31)?);

    /// How often a packet is sent again before the connection fails, from 0 to 7. Soft-RoCE takes
    /// 7 to mean for ever.
    ib_retry_count = "6", level 3, openib [ib_retry_count],
    set!(settings.ports.retry_count, |text| whole(text, 0..=7)?);

    /// InfiniBand's code, from 0 to 31, for a sender's pause when the receiver has no buffer. 1 is
    /// 0.01 ms, 6 is 0.08 ms, 25 is 61 ms and 0 is 655 ms. Intel adapters ignore it.
    ib_min_rnr_timer = "6", level 6, openib [ib_min_rnr_timer],
    set!(settings.ports.min_rnr_timer, |text| whole(text, 0..=31)?);

    /// The ways of connecting that may be used: rdmacm, udcm or both. With both, Ethernet uses
    /// rdmacm and InfiniBand udcm.
    cpc_include = "", level 2, openib [cpc_include],
    set!(settings.ports.methods, |text| methods(text, true)?);

    /// A way of connecting that must not be used.
    cpc_exclude = "", level 2, openib [cpc_exclude],
    set!(settings.ports.methods, |text| methods(text, false)?);

    /// The port number that rdma_cm listens on. 0 takes any free one, as it must when a host runs
    /// several ranks.
    connect_rdmacm_port = "0", level 6, openib [connect_rdmacm_port],
    set!(settings.ports.listen_port, |text| whole(text, 0..=u16::MAX)?);

    /// Seconds of running time for which a connection request is retried. It is extended while the
    /// peer's device answers.
    connect_timeout = "60", level 3, openib [],
    set!(settings.transport.connect_timeout, |text| timeout(text)?);

    /// Seconds of silence after which a connection is tested, so that a lost peer is noticed. 0
    /// turns it off.
    probe_interval = "10", level 3, openib [],
    set!(settings.transport.probe_interval, |text| interval(text)?);

    /// Seconds for which a connection that has broken is made again, on any port, before the peer is
    /// taken for lost. 0 turns recovery off.
    recovery_timeout = "60", level 3, openib [],
    set!(settings.transport.recovery_timeout, |text| interval(text)?);

    /// Seconds for which finalize waits for a peer that does not answer. A live peer is waited for
    /// until it has taken its messages.
    close_timeout = "10", level 6, openib [],
    set!(settings.transport.close_timeout, |text| timeout(text)?);

    /// Receive queues joined by ':'. P,size,num[,low[,window[,reserve]]] is one for each peer, and
    /// S,size,num[,low[,max_sends[,initial]]] is shared by all. X is read as S. By default there
    /// is one shared queue that fits max_send_size.
    receive_queues = "auto", level 1, openib [receive_queues],
    set!(sizes.queues, |text| Some(receive_queues(text)?));

    /// The largest message, with Open MPI's header, that is sent without waiting for the
    /// receiver. By default 16496, and 12400 from 100 Gb/s up, or less if receive_queues or
    /// max_send_size is smaller. On Soft-RoCE and Soft-iWARP it is 32880, unless either of
    /// those two is set.
    eager_limit = "auto", level 1, openib [eager_limit],
    set!(sizes.eager_limit, |text| Some(bytes(text, 0..=MAX_MESSAGE_BYTES)?));

    /// Bytes sent with the first fragment of a larger message. By default, and at most,
    /// eager_limit, or what one receive buffer holds if that is less.
    rndv_eager_limit = "auto", level 5, openib [rndv_eager_limit],
    set!(sizes.rndv_eager_limit, |text| Some(bytes(text, 0..=MAX_MESSAGE_BYTES)?));

    /// The largest fragment of a message that is copied. By default 16496, or less if
    /// receive_queues is smaller. Never below an eager_limit that is set.
    max_send_size = "auto", level 4, openib [max_send_size],
    set!(sizes.max_send_size, |text| Some(bytes(text, 0..=MAX_MESSAGE_BYTES)?));

    /// The most registered memory that one size of send buffer may take on each port.
    send_pool_size = "8m", level 5, openib [],
    set!(settings.transport.send_pool_bytes, |text| bytes(text, 4096..=MAX_SIZE)?);

    /// The most memory that may hold messages until their receivers have taken them, so that they can
    /// be sent again. On each port. A connection may always have one.
    replay_size = "64m", level 5, openib [],
    set!(settings.transport.replay_bytes, |text| bytes(text, 0..=MAX_SIZE)?);

    /// The most queue pairs that a rank has to its peers, from 4. Past that the least recently used are
    /// closed, and made again when needed. By default it follows from the device's max_qp, the ranks on
    /// the host and the locked-memory limit.
    max_connections = "auto", level 3, openib [],
    set!(settings.transport.max_connections, |text| Some(whole(text, MIN_CONNECTIONS..=1 << 24)?));

    /// The least number of entries in a completion queue. 0 sizes it from the job.
    cq_size = "0", level 6, openib [cq_size, ib_cq_size],
    set!(settings.transport.min_completions, |text| whole(text, 0..=1 << 24)?);

    /// The most bytes sent inside a work request, if the device allows as many. By default, or
    /// with -1, 256, or less where the driver has a quirk.
    max_inline_data = "auto", level 5, openib [max_inline_data, ib_max_inline_data],
    set_max_inline_data;

    /// One send in this many, from 1 to 1024, asks the device for a completion.
    signal_batch = "64", level 5, openib [],
    set!(settings.transport.signal_batch, |text| whole(text, 1..=1024)?);

    /// Write small messages to rings that the receiver polls. 0 never does, and 1 does for every
    /// size that fits. -1 leaves longer ones to SEND where the device makes them need a checksum.
    use_eager_rdma = "-1", level 1, openib [use_eager_rdma],
    set!(settings.transport.eager_rdma, |text| eager_rdma(text)?);

    /// Messages from a peer before it is offered a ring.
    eager_rdma_threshold = "16", level 5, openib [eager_rdma_threshold],
    set!(settings.transport.eager_rdma_threshold, |text| whole(text, 0..=u32::MAX)?);

    /// The most peers that are offered a ring.
    max_eager_rdma = "16", level 4, openib [max_eager_rdma],
    set!(settings.transport.max_eager_rdma, |text| whole(text, 0..=65536)?);

    /// The size of each ring: a power of two from 4k to 1m.
    eager_rdma_size = "256k", level 5, openib [],
    set!(settings.transport.ring_bytes, |text| ring_bytes(text)?);

    /// Coalesce a burst of small messages to one peer into fewer sends.
    use_message_coalescing = "1", level 4, openib [use_message_coalescing],
    set!(settings.transport.coalescing, |text| switch(text)?);

    /// Messages of a burst that go at once, before coalescing starts.
    coalescing_threshold = "1", level 5, openib [],
    set!(settings.transport.coalescing_threshold, |text| whole(text, 0..=u32::MAX)?);

    /// The operations offered to Open MPI, as names or as its number for them. Sending is always
    /// on. Without put and get, large messages are copied.
    flags = "send,put,get,atomics", level 4, openib [flags],
    set_flags;

    /// 1 does atomics on this process's memory with its CPU, and 0 with its device if that has
    /// them. By default the CPU does, since a broken connection can leave a device's atomic in doubt. With
    /// recovery_timeout 0 the device does, unless its driver has a quirk.
    software_atomics = "auto", level 5, openib [],
    set_software_atomics;

    /// Quirks that every host's rdma-core has the fix for, separated by commas: srq, atomics,
    /// inline or flush. `btl-verbs doctor` lists a port's quirks and the versions that fix them.
    ignore_quirks = "", level 5, openib [],
    set_ignore_quirks;

    /// The longest single put or get, if both ports allow as much. Longer ones are split. 0 takes
    /// the default.
    max_hw_msg_size = "1g", level 6, openib [max_hw_msg_size],
    set_max_hw_msg_size;

    /// The least message that Open MPI pipelines by puts, when mpi_leave_pinned is 0 or its
    /// buffer is not registered. By default none is. Setting it makes rndv_eager_limit 0.
    min_rdma_pipeline_size = "auto", level 6, openib [min_rdma_pipeline_size],
    set!(settings.module.min_rdma_pipeline_size, |text| Some(whole(text, 0..=usize::MAX)?));

    /// Bytes of a pipelined message that are copied.
    rdma_pipeline_send_length = "1m", level 6, openib [rdma_pipeline_send_length],
    set!(settings.module.rdma_pipeline_send_length, |text| bytes(text, 0..=MAX_SIZE)?);

    /// Bytes in each put of a pipelined message.
    rdma_pipeline_frag_size = "1m", level 6, openib [rdma_pipeline_frag_size],
    set!(settings.module.rdma_pipeline_frag_size, |text| bytes(text, 4096..=MAX_RDMA_BYTES)?);

    /// Protect registered memory from fork. -1 does so only if the kernel does not, 0 never, and
    /// 1 always.
    want_fork_support = "-1", level 6, openib [want_fork_support],
    set!(settings.ports.want_fork_support, |text| tristate(text)?);

    /// Of the BTLs that reach a peer, Open MPI sends over those with the highest value. TCP has
    /// 100, openib 1024, and shared memory 65536.
    exclusivity = "1025", level 7, openib [exclusivity],
    set!(settings.module.exclusivity, |text| whole(text, 0..=u32::MAX)?);

    /// Microseconds. Among BTLs of equal exclusivity, the lowest carries small messages.
    latency = "4", level 7, openib [latency],
    set!(settings.module.latency, |text| whole(text, 0..=u32::MAX)?);

    /// Mb/s, by which Open MPI weighs BTLs of equal exclusivity. By default the ports' speed.
    bandwidth = "auto", level 7, openib [bandwidth],
    set!(settings.module.bandwidth, |text| unless(text, "0", |text| whole(text, 1..=u32::MAX))?);
}

/// The methods that a list names or, unless `named`, those that it leaves.
fn methods(text: &str, named: bool) -> Result<Vec<Method>, Expected> {
    let method = |item: &str| match item.to_ascii_lowercase().as_str() {
        "rdmacm" | "rdma_cm" => Ok(Method::Rdmacm),
        "udcm" => Ok(Method::Udcm),
        _ => Err("a list of rdmacm and udcm"),
    };
    let listed = value::items(text).map(method).collect::<Result<Vec<_>, _>>()?;
    let left: Vec<_> = METHODS.into_iter().filter(|way| listed.contains(way) == named).collect();
    if left.is_empty() {
        return Err("a list that leaves rdmacm or udcm to connect with".into());
    }
    Ok(left)
}

fn receive_queues(text: &str) -> Result<Vec<QueueSpec>, Expected> {
    let queues = parse_receive_queues(text).map_err(|error| error.to_string())?;
    if queues.iter().all(|queue| queue.message_bytes < MIN_SEND_SIZE) {
        return Err(format!("a list with a size of {MIN_SEND_SIZE} or more, for ob1's headers"));
    }
    Ok(queues)
}

fn eager_rdma(text: &str) -> Result<EagerRdma, Expected> {
    Ok(match tristate(text)? {
        None => EagerRdma::Automatic,
        Some(false) => EagerRdma::Off,
        Some(true) => EagerRdma::On,
    })
}

fn ring_bytes(text: &str) -> Result<usize, Expected> {
    match bytes(text, RING_BYTES_RANGE) {
        Ok(size) if size.is_power_of_two() => Ok(size),
        _ => Err("a power of two from 4096 to 1048576 (4k to 1m)".into()),
    }
}

fn set_max_inline_data(draft: &mut Draft, text: &str) -> Result<(), Expected> {
    if let Some(size) = unless(text, "-1", |text| bytes(text, 0..=64 << 10))? {
        draft.settings.transport.max_inline_bytes = size;
        draft.settings.ports.max_inline_bytes = size;
        // With nothing inline, no driver's fault is in reach.
        draft.settings.ports.lifted_quirks.extend((size > 0).then_some(INLINE_QUIRK));
    }
    Ok(())
}

fn set_software_atomics(draft: &mut Draft, text: &str) -> Result<(), Expected> {
    let in_software = switch(text)?;
    draft.settings.transport.software_atomics = Some(in_software);
    draft.settings.ports.lifted_quirks.extend((!in_software).then_some(ATOMICS_QUIRK));
    Ok(())
}

fn set_ignore_quirks(draft: &mut Draft, text: &str) -> Result<(), Expected> {
    for item in value::items(text) {
        let mut with_a_fix = QUIRKS.iter().filter(|quirk| quirk.fixed_in.is_some());
        let quirk = with_a_fix.find(|quirk| quirk.name.eq_ignore_ascii_case(item));
        let quirk = quirk.ok_or("a list of srq, atomics, inline and flush")?;
        draft.settings.ports.lifted_quirks.push(quirk.name);
    }
    Ok(())
}

fn set_max_hw_msg_size(draft: &mut Draft, text: &str) -> Result<(), Expected> {
    if let Some(size) = unless(text, "0", |text| bytes(text, 4096..=MAX_RDMA_BYTES))? {
        draft.settings.transport.max_request_bytes = size as u64;
    }
    Ok(())
}

fn set_flags(draft: &mut Draft, text: &str) -> Result<(), Expected> {
    let word = value::flags(text)?;
    let module = &mut draft.settings.module;
    module.put = word & value::FLAG_PUT != 0;
    module.get = word & value::FLAG_GET != 0;
    module.atomics = word & value::FLAG_ATOMICS != 0;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_that_is_shown_is_the_one_in_force() {
        for parameter in PARAMETERS.iter().filter(|it| !["", "auto"].contains(&it.default)) {
            let mut draft = Draft::default();
            (parameter.apply)(&mut draft, parameter.default).unwrap();
            assert_eq!(draft, Draft::default(), "{}", parameter.name);
        }
    }

    #[test]
    fn the_help_names_every_quirk_that_can_be_ignored() {
        let help = PARAMETERS.iter().find(|it| it.name == "ignore_quirks").unwrap().help;
        let refusal = set_ignore_quirks(&mut Draft::default(), "iwpmd").unwrap_err();
        for quirk in QUIRKS.iter().filter(|quirk| quirk.fixed_in.is_some()) {
            assert!(help.contains(quirk.name) && refusal.contains(quirk.name), "{}", quirk.name);
        }
    }

    #[test]
    fn the_help_states_the_default_message_size() {
        let stating = |bytes: usize| {
            let stating = PARAMETERS.iter().filter(|it| it.help.contains(&bytes.to_string()));
            stating.map(|it| it.name).collect::<Vec<_>>()
        };
        assert_eq!(stating(crate::settings::sizes::FAST_LINK_EAGER_LIMIT), ["eager_limit"]);
        assert_eq!(stating(crate::settings::sizes::SYSTEM_CALL_EAGER_LIMIT), ["eager_limit"]);
        let message_bytes = crate::protocol::config::DEFAULT_MESSAGE_BYTES;
        assert_eq!(stating(message_bytes), ["eager_limit", "max_send_size"]);
    }
}
