//! MCA parameters and MPI_T counters. Open MPI holds the text of each setting; `settings` reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, c_char};
use std::{env, fs, ptr};

use super::{guard, state::State, sys};
use crate::settings::{
    self, BUILD_VARIABLE, GIVEN_PREFIX, Given, PARAMETERS, Parameter, Settings, dump,
};
use crate::{lock::Lock, protocol::COUNTERS};

/// The variables that list the files which Open MPI has read settings from.
const FILE_LISTS: [&str; 3] =
    ["mca_base_param_files", "mca_base_envar_file_prefix", "mca_base_override_param_file"];
/// What `glue_register_parameter` takes for a hidden variable.
const HIDDEN: u8 = 0;

fn c_text(text: &str) -> CString {
    CString::new(text).expect("neither our texts nor Open MPI's have a NUL")
}

/// Where Open MPI keeps each variable's value, by name.
static VALUES: Lock<BTreeMap<String, Box<usize>>> = Lock::new(BTreeMap::new());

fn register_text(component: *const sys::mca_base_component_t, texts: [&str; 3], level: u8) {
    let [name, help, default] = texts.map(c_text);
    let mut values = VALUES.lock();
    let storage =
        ptr::from_mut(&mut **values.entry(texts[0].into()).or_default()).cast::<*mut c_char>();
    // SAFETY: Open MPI copies all three texts, and stores its copy of the value in a place that lasts.
    unsafe {
        storage.write(default.as_ptr().cast_mut());
        sys::glue_register_parameter(
            component,
            name.as_ptr(),
            help.as_ptr(),
            level.into(),
            storage,
        );
    }
}

/// `build` is this build's file, and the version that it is for.
pub fn register(component: *const sys::mca_base_component_t, build: [&str; 2]) {
    register_text(component, [BUILD_VARIABLE, build[0], build[1]], HIDDEN);
    let given = all_given();
    let inherited = settings::inherited(|name| given.get(name).cloned());
    for parameter in PARAMETERS {
        let (help, default) = match inherited.get(parameter.name) {
            Some(it) => (&*format!("{} Now set by {it}.", parameter.help), &*it.given.value),
            None => (parameter.help, parameter.default),
        };
        register_text(component, [parameter.name, help, default], parameter.level);
    }
    for (name, Given { value, origin }) in &all_given() {
        register_text(component, [&format!("{GIVEN_PREFIX}{name}"), origin, value], HIDDEN);
    }
    for (index, counter) in COUNTERS.iter().enumerate() {
        let [name, help] = [counter.name, counter.help].map(c_text);
        // A level says how things stand, rather than how often something has happened.
        let is_level = counter.name.starts_with("open_") || counter.name.ends_with("pinned_bytes");
        // SAFETY: Open MPI copies both texts.
        unsafe {
            sys::glue_register_counter(component, name.as_ptr(), help.as_ptr(), is_level, index)
        };
    }
}

/// Zero unless the module is in use.
pub extern "C" fn read_counter(index: usize) -> u64 {
    guard(|| State::shared().map_or(0, |state| (COUNTERS[index].read)(&state.counters())))
}

/// A registered variable, as `ompi_info` would print it.
fn dump_of(full_name: &str) -> Option<String> {
    // SAFETY: the name is only read, and the result is ours to free.
    unsafe { sys::take_text(sys::glue_dump_variable(c_text(full_name).as_ptr())) }
}

fn value_of(full_name: &str) -> Option<String> {
    dump::field(&dump_of(full_name)?, full_name, "value").map(Into::into)
}

/// What the user has set a parameter to, whether or not its component has registered it.
///
/// Open MPI also finds a variable by its project's name and its own. So `btl_openib_mtu` is read as
/// `openib_mtu` of a project `btl`, which cannot clash with the variable that openib may register.
pub fn given(full_name: &str) -> Option<Given> {
    let parts: Vec<_> = full_name.splitn(3, '_').map(c_text).collect();
    // Open MPI would print another component's number or choice in words of its own.
    let is_text = parts.len() == 1 || full_name.starts_with(settings::PREFIX);
    let (dump, name) = match &parts[..] {
        _ if is_text && let Some(dump) = dump_of(full_name) => {
            return dump::given(&dump, full_name);
        }
        // SAFETY: the texts are copied, and the result is ours to free.
        [list] => unsafe {
            (sys::glue_dump_new_variable(c"ompi".as_ptr(), list.as_ptr(), ptr::null()), full_name)
        },
        // SAFETY: as above.
        [project, framework, name] => unsafe {
            let dump =
                sys::glue_dump_new_variable(project.as_ptr(), framework.as_ptr(), name.as_ptr());
            (dump, full_name.split_once('_')?.1)
        },
        _ => return None,
    };
    // SAFETY: it is null or ours to free.
    dump::given(&unsafe { sys::take_text(dump) }?, name)
}

/// Every setting under our prefix or openib's, known or not. Open MPI cannot list those, so it is asked
/// about each such word of the environment and of its files.
pub fn all_given() -> BTreeMap<String, Given> {
    let lists: Vec<String> = FILE_LISTS.into_iter().filter_map(value_of).collect();
    let files = lists.iter().flat_map(|list| list.split([',', ':'])).flat_map(fs::read);
    let texts = files.chain(env::vars_os().map(|(name, _)| name.into_encoded_bytes()));
    let known = PARAMETERS.iter().flat_map(Parameter::full_names);
    let names: BTreeSet<_> =
        texts.flat_map(|text| settings::names_in(&text)).chain(known).collect();
    let setting =
        |name: String| Some((name.clone(), given(&name).filter(|it| !it.value.is_empty())?));
    names.into_iter().filter_map(setting).collect()
}

pub fn resolve() -> Result<Settings, settings::Error> {
    let given = all_given();
    let mut settings = settings::resolve(|name| given.get(name).cloned())?;
    settings.warnings.extend(settings::misspellings(given.into_keys()));
    Ok(settings)
}

/// Whether the job has named the plug-in, rather than left the choice to Open MPI.
pub fn is_asked_for() -> bool {
    value_of("btl").is_some_and(|list| settings::includes(&list, "verbs"))
        || resolve().is_ok_and(|settings| settings.require)
}

/// What the user has set `mpi_leave_pinned` to, unless it is left to the network.
pub fn leave_pinned() -> Option<bool> {
    dump::given(&dump_of("mpi_leave_pinned")?, "mpi_leave_pinned")?.value.parse().ok()
}
