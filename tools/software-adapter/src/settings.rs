//! The `SOFTWARE_ADAPTER_*` environment variables.

use std::env;
use std::path::PathBuf;
use std::sync::LazyLock;

use device_model::Profile;

use crate::families::{FAMILIES, Family};

pub struct Settings {
    /// Processes that name the same directory are on the same fabric.
    pub directory: PathBuf,
    pub ports: u8,
    pub prints_statistics: bool,
    /// 0 for no breaks.
    pub requests_per_break: u64,
    /// Whether it admits to placing writes in order, when it does so.
    pub promises_order: bool,
    pub family: &'static Family,
    /// The family's, as the other variables change it.
    pub profile: Profile,
}

/// Read on first use, so that a process which never asks for a device is left alone.
pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| read().unwrap_or_else(|why| die(&why)));

/// Apart from [`SETTINGS`], since a process that never asks for a device may ask this.
pub fn limits_registration() -> bool {
    env::var_os("SOFTWARE_ADAPTER_MAX_REGISTERED_BYTES").is_some_and(|text| !text.is_empty())
}

/// Ends the process: a transport that merely found no device would quietly run on another.
pub fn die(why: &str) -> ! {
    crate::say(format_args!("error: {why}"));
    // SAFETY: `_exit` has no preconditions. Exit handlers could wait for what this thread holds.
    unsafe { libc::_exit(1) }
}

fn setting<T>(
    name: &str,
    default: T,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<T, String> {
    let name = format!("SOFTWARE_ADAPTER_{name}");
    let text = env::var_os(&name).unwrap_or_default().to_string_lossy().into_owned();
    match text.trim() {
        "" => Ok(default),
        word => parse(&word.to_lowercase()).ok_or(format!("{name} is {text:?}, not {expected}")),
    }
}

fn switch(name: &str, default: bool) -> Result<bool, String> {
    setting(name, default, "0 or 1", |word| match word {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    })
}

fn read() -> Result<Settings, String> {
    let directory =
        env::var_os("SOFTWARE_ADAPTER_DIR")
            .filter(|directory| !directory.is_empty())
            .ok_or("set SOFTWARE_ADAPTER_DIR to a directory on tmpfs, such as /dev/shm/fabric")?;
    let max_registered_bytes =
        setting("MAX_REGISTERED_BYTES", u64::MAX, "a number of bytes", |word| word.parse().ok())?;
    let names = FAMILIES.each_ref().map(|family| family.name).join(", ");
    let family = setting("PROFILE", &FAMILIES[0], &format!("one of {names}"), |word| {
        FAMILIES.iter().find(|family| family.name == word)
    })?;
    let writes_in_order = switch("IN_ORDER", family.profile.writes_in_order)?;
    Ok(Settings {
        directory: std::path::absolute(directory).map_err(|error| error.to_string())?,
        ports: setting("PORTS", 1, "1 or 2", |word| {
            word.parse().ok().filter(|n| matches!(n, 1 | 2))
        })?,
        requests_per_break: setting("BREAK_EVERY", 0, "a number of requests", |word| {
            word.parse().ok()
        })?,
        prints_statistics: switch("STATS", false)?,
        promises_order: switch("PROMISES_ORDER", true)? && writes_in_order,
        family,
        profile: Profile {
            writes_in_order,
            atomics: switch("ATOMICS", family.profile.atomics)?,
            max_registered_bytes,
            ..family.profile
        },
    })
}
