//! Finds the host's ports, and opens the best of those that the options allow.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use rdma_sys::{IBV_FORK_DISABLED, ibv_fork_init, ibv_is_fork_initialized, ibv_qp_type};

use super::choice::{self, Choice};
use super::device::{Device, DeviceList, Listed};
use super::events::Source;
use super::fabric::{Speed, Verbs};
use super::facts::PortFacts;
use super::host::{self, Netdev};
use super::options::Options;
use super::queue_pair::{OwnedQp, Parts};
use super::queues::CompletionQueue;
use super::quirks::{self, Corrected, Identity, PortQuirk};
use super::rail::Rail;
use super::registrar::Registrar;
use super::removals::Removals;
use super::survey::{Finding, Survey, Unusable};
use super::sys::check;
use super::waiter::Waiter;
use super::{rdmacm, udcm};
use crate::protocol::fabric::{Capabilities, MAX_RAILS};
use crate::protocol::fault::DeviceError;
use crate::protocol::wire::modex::{Link, Method, Port};

/// No device takes more inline, so a larger wish would only lengthen the search.
const MAX_INLINE_BYTES: usize = 1024;
const INLINE_STEP_BYTES: usize = 16;

/// Some devices claim more, yet keep the top bit of a length for other uses.
const MAX_REQUEST_BYTES: u32 = 1 << 30;

/// rdma_cm reads 255 as a wildcard.
const MAX_READ_DEPTH: i32 = 128;

/// Says what [`Verbs::open`] would make of each port, by opening them and closing them again.
pub fn survey(options: &Options) -> Survey {
    Verbs::open(options).1
}

impl Verbs {
    /// Opens the usable ports, if there are any, and says what became of each. Prints nothing.
    pub fn open(options: &Options) -> (Option<Self>, Survey) {
        let fork = protect_from_fork(options.want_fork_support);
        let (netdevs, devices) = (host::netdevs(), DeviceList::get());
        let unmatched = options.interfaces.entries().to_vec();
        let mut search = Search {
            options,
            netdevs: &netdevs,
            survey: Survey { ports: Vec::new(), unmatched },
            candidates: Vec::new(),
        };
        devices.iter().flat_map(DeviceList::iter).for_each(|listed| search.visit_device(listed));
        let Search { mut survey, mut candidates, .. } = search;
        candidates.sort_by_key(|candidate| (!candidate.near, Reverse(candidate.facts.megabits)));

        let mut verbs = None;
        for candidate in &candidates {
            let finding = &mut survey.ports[candidate.finding];
            finding.verdict = match &mut verbs {
                Some(verbs) => Ok(verbs),
                None => Self::without_rails(fork).map(|new| verbs.insert(new)),
            }
            .and_then(|verbs| verbs.add_rail(candidate, options));
            if finding.verdict.is_ok() {
                finding.quirks.clone_from(&candidate.quirks);
            }
        }
        (verbs.filter(|verbs| !verbs.rails.is_empty()), survey)
    }

    fn without_rails(fork: Result<(), DeviceError>) -> Result<Self, Unusable> {
        fork?;
        let (waiter, removals) = (Waiter::new()?, Removals::open());
        removals.iter().try_for_each(|it| waiter.watch(it.event_fd(), Source::Removals.token()))?;
        Ok(Self {
            cqs: Default::default(),
            events: VecDeque::new(),
            rdmacm: None,
            parked: Default::default(),
            udcm: Default::default(),
            rails: Vec::new(),
            capabilities: Vec::new(),
            lost: [false; MAX_RAILS],
            is_service_muted: false,
            fallbacks: Default::default(),
            released: [false; MAX_RAILS],
            speed: Speed { megabits: 0, posts_by_system_call: true },
            registrar: Registrar::new(&[]),
            removals,
            waiter,
        })
    }

    fn add_rail(&mut self, port: &Candidate, options: &Options) -> Result<Capabilities, Unusable> {
        let index = self.rails.len();
        match options.max_ports {
            Some(limit) if index >= limit => return Err(Unusable::BeyondMaxPorts(limit)),
            _ if index == MAX_RAILS => return Err(Unusable::Surplus),
            _ => {}
        }
        let sibling = self.rails.iter().find(|rail| rail.device.name == port.facts.device_name);
        let known_device = sibling.map(|rail| rail.port.device);
        let device_number = known_device.unwrap_or(self.registrar.devices() as u8);
        let published = port.published(device_number);
        let device = match sibling {
            Some(rail) => Arc::clone(&rail.device),
            None => port.open_device(&published)?,
        };
        let rail = Arc::new(port.rail(index, device, published, options));
        let mut capabilities = port.capabilities(&rail, probe_inline_bytes(&rail)?);

        let device_fd = known_device.is_none().then(|| rail.device.event_fd());
        device_fd.map_or(Ok(()), |fd| self.waiter.watch(fd, Source::Device(index).token()))?;
        let service = self.listen(&rail).inspect_err(|_| {
            device_fd.into_iter().for_each(|fd| self.waiter.unwatch(fd));
        })?;
        capabilities.port.service = service.into();
        if rail.port.method == Method::Rdmacm && rail.corrected.rdmacm_may_stop {
            // The port works without it.
            capabilities.port.fallback = self.listen_for_datagrams(&rail).unwrap_or(0).into();
        }

        self.speed.megabits += port.facts.megabits;
        self.speed.posts_by_system_call &= rail.corrected.posts_by_system_call;
        self.rails.push(rail);
        self.capabilities.push(capabilities.clone());
        self.registrar = Registrar::new(&self.rails);
        Ok(capabilities)
    }

    fn listen_for_datagrams(&mut self, rail: &Arc<Rail>) -> Result<u32, DeviceError> {
        let manager = udcm::Manager::open(rail)?;
        self.waiter.watch(manager.event_fd(), Source::Datagrams(rail.index).token())?;
        Ok(self.udcm[rail.index].insert(manager).number())
    }

    /// Starts to take requests on the rail, and says where peers must send them.
    fn listen(&mut self, rail: &Arc<Rail>) -> Result<u32, Unusable> {
        if rail.port.method == Method::Udcm {
            return Ok(self.listen_for_datagrams(rail)?);
        }
        let manager = match &mut self.rdmacm {
            Some(manager) => manager,
            none => {
                let manager = rdmacm::Manager::open()?;
                let watch = |fd| self.waiter.watch(fd, Source::Rdmacm.token());
                manager.event_fds().into_iter().try_for_each(watch)?;
                none.insert(manager)
            }
        };
        manager.listen(rail).map(u32::from)
    }
}

/// Must come before any registration, and with some drivers before any device is opened, so only
/// an explicit wish can fail.
fn protect_from_fork(wanted: Option<bool>) -> Result<(), DeviceError> {
    // SAFETY: neither call takes anything.
    unsafe {
        if wanted == Some(false) || ibv_is_fork_initialized() != IBV_FORK_DISABLED {
            return Ok(());
        }
        let outcome = check("ibv_fork_init", ibv_fork_init());
        if wanted == Some(true) { outcome } else { Ok(()) }
    }
}

/// Verbs has no query for the inline limit, so this asks for less until a queue pair is granted.
fn probe_inline_bytes(rail: &Rail) -> Result<usize, DeviceError> {
    let completions = Arc::new(CompletionQueue::polled(rail, 2)?);
    let ceiling = rail.corrected.max_inline_bytes.min(MAX_INLINE_BYTES);
    let mut asked = rail.options.max_inline_bytes.min(ceiling);
    loop {
        let parts = Parts {
            kind: ibv_qp_type::IBV_QPT_RC,
            context: None,
            sends: Arc::clone(&completions),
            receives: Arc::clone(&completions),
            shared: None,
            send_depth: 1,
            receive_depth: 1,
            inline_bytes: asked,
        };
        match OwnedQp::new(&rail.device, parts) {
            Ok(trial) => return Ok(asked.min(trial.granted_inline_bytes)),
            Err(error) if asked == 0 => return Err(error),
            Err(_) => asked = (asked - 1) / INLINE_STEP_BYTES * INLINE_STEP_BYTES,
        }
    }
}

/// A walk over every port of every device.
struct Search<'a> {
    options: &'a Options,
    netdevs: &'a [Netdev],
    survey: Survey,
    candidates: Vec<Candidate<'a>>,
}

impl<'a> Search<'a> {
    fn visit_device(&mut self, listed: Listed<'a>) {
        let opened = match listed.is_reliable() {
            true => listed.open().map_err(Unusable::from),
            false => Err(Unusable::Unreliable),
        };
        match opened {
            Ok(device) => {
                let first = self.candidates.len();
                (1..=device.limits.phys_port_cnt)
                    .for_each(|port| self.visit_port(listed, &device, port));
                // Otherwise it closes here, before librdmacm opens it.
                let ports = &mut self.candidates[first..];
                if ports.iter().all(|port| port.choice.method == Method::Udcm) {
                    ports.iter_mut().for_each(|port| port.device = Some(Arc::clone(&device)));
                }
            }
            Err(reason) => self.record_unreadable(listed.name(), reason),
        }
    }

    /// Records a device or port that says nothing about itself. A filter that leaves it out is the
    /// better reason: the user does not want to hear of its troubles.
    fn record_unreadable(&mut self, name: String, reason: Unusable) {
        let device = |name: &str| name.split(':').next().map(str::to_owned);
        let names_it = |entry: &String| device(entry) == device(&name);
        self.survey.unmatched.retain(|entry| !names_it(entry));
        let filter = &self.options.interfaces;
        let reason = if filter.admits(names_it) { reason } else { choice::name_refusal(filter) };
        self.survey.ports.push(Finding {
            name,
            netdev: None,
            verdict: Err(reason),
            was_candidate: false,
            quirks: Vec::new(),
        });
    }

    fn visit_port(&mut self, listed: Listed<'a>, device: &Device, number: u8) {
        let facts = match PortFacts::query(device, number, self.options.pkey.is_some()) {
            Ok(facts) => facts,
            Err(error) => {
                return self.record_unreadable(format!("{}:{number}", device.name), error.into());
            }
        };
        let sources = choice::sources(&facts, self.netdevs);
        self.survey.unmatched.retain(|name| {
            !choice::names_port(name, &facts)
                && !sources.iter().any(|source| choice::names_netdev(name, source))
        });
        let choice = choice::choose(&facts, self.netdevs, self.options);
        let netdev = match &choice {
            Ok(choice) => choice.source.netdev,
            Err(_) => sources.iter().find_map(|source| source.netdev),
        };
        let finding = self.survey.ports.len();
        self.survey.ports.push(Finding {
            name: facts.name(),
            netdev: netdev.map(|netdev| netdev.name.clone()),
            // A candidate is surplus until its turn comes.
            verdict: Err(choice.clone().err().unwrap_or(Unusable::Surplus)),
            was_candidate: choice.is_ok(),
            quirks: Vec::new(),
        });
        if let Ok(choice) = choice {
            let near = self.options.ignore_locality || host::is_near(&device.sysfs);
            let identity = identify(device, &facts);
            let quirks = quirks::find(&identity, &self.options.lifted_quirks);
            let corrected = Corrected::new(&identity, &quirks);
            self.candidates.push(Candidate {
                finding,
                listed,
                device: None,
                facts,
                choice,
                near,
                quirks,
                corrected,
            });
        }
    }
}

fn identify(device: &Device, port: &PortFacts) -> Identity {
    Identity {
        vendor_id: device.limits.vendor_id,
        pci_driver: host::pci_driver(&device.sysfs),
        is_iwarp: device.iwarp,
        // On iWARP a send to an empty shared queue ends the connection instead of being retried.
        has_shared_queues: device.limits.max_srq > 0 && !device.iwarp,
        has_atomics: device.has_atomics(),
        max_request_bytes: port.max_request_bytes,
    }
}

/// A port that the options allow.
struct Candidate<'a> {
    /// Its place in the survey.
    finding: usize,
    listed: Listed<'a>,
    /// If it was left open.
    device: Option<Arc<Device>>,
    facts: PortFacts,
    choice: Choice<'a>,
    near: bool,
    quirks: Vec<PortQuirk>,
    corrected: Corrected,
}

impl Candidate<'_> {
    fn netdev_index(&self) -> u32 {
        self.choice.source.netdev.map_or(0, |netdev| netdev.index)
    }

    fn open_device(&self, port: &Port) -> Result<Arc<Device>, DeviceError> {
        match (&self.device, port.method) {
            (Some(device), _) => Ok(Arc::clone(device)),
            (None, Method::Udcm) => self.listed.open(),
            (None, Method::Rdmacm) => self.listed.open_with_rdmacm(rdmacm::SocketAddress::new(
                self.netdev_index(),
                port,
                0,
            )?),
        }
    }

    /// The port as its peers will see it, but for where it listens.
    fn published(&self, device_number: u8) -> Port {
        let Self { facts, choice, .. } = self;
        // On InfiniBand an IP address says who can be reached only if rdma_cm goes by it.
        let by_ip = facts.link != Link::InfiniBand || choice.method == Method::Rdmacm;
        let address = choice.source.address.filter(|_| by_ip).map(|subnet| subnet.mapped());
        let mut device_name = [0; 16];
        device_name.iter_mut().zip(facts.device_name.bytes()).for_each(|(to, from)| *to = from);
        Port {
            link: facts.link,
            method: choice.method,
            device: device_number,
            near: self.near,
            gid: choice.source.gid.value.octets(),
            ip: address.map_or([0; 16], |(ip, _)| ip.octets()),
            subnet_bits: address.map_or(0, |(_, bits)| bits),
            number: facts.number,
            lid: facts.lid.into(),
            pkey: choice.pkey.into(),
            mtu_bytes: (choice.mtu_bytes as u16).into(),
            service: 0.into(),
            fallback: 0.into(),
            device_name,
        }
    }

    fn rail(&self, index: usize, device: Arc<Device>, port: Port, options: &Options) -> Rail {
        let Self { facts, choice, .. } = self;
        let limits = &device.limits;
        let read_depth = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom);
        Rail {
            index,
            device,
            port,
            gid_index: choice.source.gid.index.into(),
            is_roce_v2: choice.source.gid.roce_v2,
            pkey_index: choice.pkey_index,
            netdev_index: self.netdev_index(),
            needs_global_route: facts.needs_global_route,
            read_depth: read_depth.clamp(1, MAX_READ_DEPTH) as u8,
            corrected: self.corrected,
            options: options.clone(),
        }
    }

    fn capabilities(&self, rail: &Rail, max_inline_bytes: usize) -> Capabilities {
        let limits = &rail.device.limits;
        let count = |limit: i32| usize::try_from(limit).unwrap_or(0);
        let Corrected { has_shared_queues, has_atomics, max_request_bytes, .. } = self.corrected;
        Capabilities {
            name: self.facts.name(),
            port: rail.port,
            max_inline_bytes,
            max_queue_depth: count(limits.max_qp_wr),
            max_shared_depth: if has_shared_queues { count(limits.max_srq_wr) } else { 0 },
            max_queue_pairs: count(limits.max_qp),
            max_completions: count(limits.max_cqe),
            read_depth: rail.read_depth,
            overtakes_reads: self.corrected.overtakes_reads,
            max_request_bytes: max_request_bytes.min(MAX_REQUEST_BYTES).into(),
            atomics: has_atomics,
            page_bytes: host::page_bytes(),
        }
    }
}
