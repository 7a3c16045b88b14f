//! Turns the text of MCA parameters into checked settings.
//!
//! Every parameter is registered with Open MPI as a string and read here. Open MPI's numbers and
//! switches would refuse `auto`, which every parameter takes.

#![forbid(unsafe_code)]

pub mod dump;
mod names;
mod queues;
mod sizes;
mod table;
mod value;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

pub use names::{
    BUILD_VARIABLE, ENVIRONMENT_PREFIX, GIVEN_PREFIX, OPENIB_PREFIX, PREFIX, RETIRED, allows,
    ignored, includes, misspellings, names_in, parameter_named, why_ignored,
};
pub use queues::{QueueError, parse_receive_queues, receive_queues_text};
pub use table::{PARAMETERS, Parameter};

use crate::protocol::config::{Config, DEFAULT_MESSAGE_BYTES, OB1_HEADER_BYTES};
use crate::verbs::{Options, Speed};
use table::{Draft, RIVALS};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The caller fills in `memlock_bytes` and `expected_peers`.
    pub transport: Config,
    pub ports: Options,
    pub module: ModuleSettings,
    pub require: bool,
    pub summary: bool,
    pub stall_report: Option<Duration>,
    pub warn_nonexistent_if: bool,
    /// Settings that were accepted but are unlikely to be what the user meant.
    pub warnings: Vec<String>,
    /// One for each parameter.
    pub effective: Vec<Effective>,
}

/// The value that a parameter ends up with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effective {
    name: &'static str,
    value: String,
    /// `None` for a default.
    pub origin: Option<String>,
}

impl fmt::Display for Effective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = self.origin.as_deref().unwrap_or("default");
        write!(f, "{PREFIX}{} = {} ({origin})", self.name, self.value)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transport: Config::default(),
            ports: Options::default(),
            module: ModuleSettings::default(),
            require: false,
            summary: false,
            stall_report: None,
            warn_nonexistent_if: true,
            warnings: Vec::new(),
            effective: Vec::new(),
        }
    }
}

impl Settings {
    /// Whether the user set a parameter, named without its prefix.
    pub fn is_set(&self, name: &str) -> bool {
        self.effective.iter().any(|it| it.name == name && it.origin.is_some())
    }
}

/// What the module tells Open MPI about itself. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModuleSettings {
    pub eager_limit: usize,
    /// What takes its place on a fast link.
    pub fast_link_eager_limit: usize,
    /// And on a device where a post is a system call. It can be more than `max_send_size`.
    pub system_call_eager_limit: usize,
    pub rndv_eager_limit: usize,
    pub max_send_size: usize,
    pub rdma_pipeline_send_length: usize,
    pub rdma_pipeline_frag_size: usize,
    /// `None` leaves it to the caller, who knows whether registrations are cached.
    pub min_rdma_pipeline_size: Option<usize>,
    pub exclusivity: u32,
    /// In microseconds.
    pub latency: u32,
    /// In Mb/s. `None` takes the ports' speed.
    pub bandwidth: Option<u32>,
    pub put: bool,
    pub get: bool,
    pub atomics: bool,
}

impl ModuleSettings {
    pub fn eager_limit_at(&self, speed: Speed) -> usize {
        match speed {
            Speed { posts_by_system_call: true, .. } => self.system_call_eager_limit,
            Speed { megabits: sizes::FAST_LINK_MEGABITS.., .. } => self.fast_link_eager_limit,
            _ => self.eager_limit,
        }
    }

    pub fn rndv_eager_limit_at(&self, speed: Speed) -> usize {
        let eager_limit = self.eager_limit_at(speed);
        // Below the eager limit ob1 adds its header on top, and a first fragment should be one frame.
        let is_in_pieces = eager_limit > self.max_send_size;
        self.rndv_eager_limit.min(if is_in_pieces {
            self.max_send_size - OB1_HEADER_BYTES
        } else {
            eager_limit
        })
    }

    pub fn min_rdma_pipeline_size_at(&self, speed: Speed) -> Option<usize> {
        // ob1 subtracts these two from a pipelined message's length.
        let copied_bytes = self.eager_limit_at(speed) + self.rdma_pipeline_send_length;
        self.min_rdma_pipeline_size.map(|bytes| bytes.max(copied_bytes))
    }

    /// The most that a descriptor may hold.
    pub fn max_descriptor_bytes(&self) -> usize {
        self.max_send_size.max(self.system_call_eager_limit)
    }
}

impl Default for ModuleSettings {
    fn default() -> Self {
        Self {
            eager_limit: DEFAULT_MESSAGE_BYTES,
            fast_link_eager_limit: sizes::FAST_LINK_EAGER_LIMIT,
            system_call_eager_limit: sizes::SYSTEM_CALL_EAGER_LIMIT,
            rndv_eager_limit: DEFAULT_MESSAGE_BYTES,
            max_send_size: DEFAULT_MESSAGE_BYTES,
            rdma_pipeline_send_length: 1 << 20,
            rdma_pipeline_frag_size: 1 << 20,
            min_rdma_pipeline_size: None,
            exclusivity: 1025,
            latency: 4,
            bandwidth: None,
            put: true,
            get: true,
            atomics: true,
        }
    }
}

/// A parameter's text, and where the user set it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Given {
    pub value: String,
    pub origin: String,
}

impl Given {
    pub fn asks_for_default(&self) -> bool {
        let text = value::bare(&self.value);
        text.is_empty() || text.eq_ignore_ascii_case("auto")
    }
}

/// A setting under the name that the user typed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Typed {
    pub name: String,
    pub given: Given,
}

impl fmt::Display for Typed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {:?} ({})", self.name, self.given.value, self.given.origin)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{setting} must be {expected}")]
    Value { setting: Box<Typed>, expected: String },
    #[error("{} and {} are both set, but only one of them may be", .0[0], .0[1])]
    Rivals(Box<[Typed; 2]>),
}

/// Reads every parameter. `lookup` takes a full name and answers `None` if it is unset.
pub fn resolve(lookup: impl FnMut(&str) -> Option<Given>) -> Result<Settings, Error> {
    let chosen = Chosen::gather(lookup)?;
    let mut draft = Draft::default();
    for (parameter, typed) in &chosen.0 {
        (parameter.apply)(&mut draft, typed.text()).map_err(|expected| typed.refused(expected))?;
    }
    let Draft { mut settings, sizes } = draft;
    settings.transport.queues = sizes.fit(&mut settings.module).map_err(|misfit| {
        let [limit, queues] = [misfit.limit, "receive_queues"]
            .map(|name| chosen.get(name).expect("a default gives way, so both were set"));
        limit.refused(format!(
            "at most {}, the largest size in {queues}",
            misfit.largest_queue_bytes
        ))
    })?;
    settings.warnings.extend(chosen.get("ib_timeout").and_then(|it| slow_timeout(it, &settings)));
    settings.effective = PARAMETERS.iter().map(|it| chosen.describe(it, &settings)).collect();
    Ok(settings)
}

/// The parameters that take their values from openib's names.
pub fn inherited(lookup: impl FnMut(&str) -> Option<Given>) -> BTreeMap<&'static str, Typed> {
    let chosen = Chosen::gather(lookup).into_iter().flat_map(|chosen| chosen.0);
    chosen.filter(|(_, typed)| typed.is_openibs()).map(|(it, typed)| (it.name, typed)).collect()
}

impl Typed {
    fn text(&self) -> &str {
        value::bare(&self.given.value)
    }

    fn is_openibs(&self) -> bool {
        self.name.starts_with(OPENIB_PREFIX)
    }

    fn refused(&self, expected: String) -> Error {
        Error::Value { setting: Box::new(self.clone()), expected }
    }
}

/// The parameters that the user set, each under the name that takes precedence.
struct Chosen(Vec<(&'static Parameter, Typed)>);

impl Chosen {
    fn gather(mut lookup: impl FnMut(&str) -> Option<Given>) -> Result<Self, Error> {
        let mut typed = |name: String| Some(Typed { given: lookup(&name)?, name });
        let found = PARAMETERS.iter().filter_map(|parameter| {
            let typed = parameter.full_names().find_map(&mut typed)?;
            (!typed.given.asks_for_default()).then_some((parameter, typed))
        });
        let mut chosen = Self(found.collect());
        for pair in RIVALS {
            let [Some(one), Some(other)] = pair.map(|name| chosen.get(name).cloned()) else {
                continue;
            };
            if one.is_openibs() == other.is_openibs() {
                return Err(Error::Rivals(Box::new([one, other])));
            }
            // A site's old if_exclude must not stop a user's new if_include.
            let overruled = if one.is_openibs() { one } else { other };
            chosen.0.retain(|(_, typed)| *typed != overruled);
        }
        Ok(chosen)
    }

    fn get(&self, name: &str) -> Option<&Typed> {
        self.0.iter().find(|(parameter, _)| parameter.name == name).map(|(_, typed)| typed)
    }

    fn describe(&self, parameter: &Parameter, settings: &Settings) -> Effective {
        let typed = self.get(parameter.name);
        let value = match parameter.name {
            "eager_limit" => settings.module.eager_limit.to_string(),
            "rndv_eager_limit" => settings.module.rndv_eager_limit.to_string(),
            "max_send_size" => settings.module.max_send_size.to_string(),
            "receive_queues" => receive_queues_text(&settings.transport.queues),
            _ => typed.map_or(parameter.default, Typed::text).into(),
        };
        let origin = typed.map(|typed| match typed.is_openibs() {
            true => format!("{}, {}", typed.name, typed.given.origin),
            false => typed.given.origin.clone(),
        });
        Effective { name: parameter.name, value, origin }
    }
}

/// People take the exponent for seconds, and then a lost peer looks like a hang.
fn slow_timeout(typed: &Typed, settings: &Settings) -> Option<String> {
    let try_seconds = 4.096e-6 * f64::from(settings.ports.timeout_exponent).exp2();
    let minutes = try_seconds * f64::from(settings.ports.retry_count + 1) / 60.0;
    (minutes > 60.0).then(|| {
        format!("{typed} is an exponent: a lost peer will be noticed after {minutes:.0} minutes")
    })
}
