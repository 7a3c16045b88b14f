//! Starting the transport, or saying why not.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Once};

use super::{cache::Registrations, guard, helper, modex, module, parameters, report};
use super::{sessions, sessions::SessionLock, state::State, stop, sys, yielding::Yielding};
use crate::protocol::{Fault, Transport};
use crate::settings::{self, Settings};
use crate::verbs::{Finding, Survey, Unusable, Verbs, memlock_limit_bytes};

/// False if the component steps aside.
pub fn start(component: *mut sys::mca_btl_base_component_t, mut settings: Settings) -> bool {
    settings.warnings.iter().for_each(|warning| report::warn_once_per_host(warning));
    describe_settings(&settings);
    sessions::count_start();
    let (verbs, survey) = Verbs::open(&settings.ports);
    describe_ports(&survey);
    let Some(verbs) = verbs else {
        let (reason, reporter) = why_no_port(&survey);
        return step_aside(&reason, reporter, &settings);
    };
    let own = report::own_process();
    settings.transport.memlock_bytes = memlock_limit_bytes();
    settings.transport.expected_peers = own.job_size.saturating_sub(1).max(1);
    settings.transport.ranks_on_host = own.ranks_on_host;
    let (waiter, speed) = (verbs.waiter(), verbs.speed());
    settings.transport.posts_by_system_call = speed.posts_by_system_call;
    let for_cache = (verbs.registrar(), verbs.waiter());
    // The standard library keys this from the system's random source.
    let token = RandomState::new().hash_one(own.name);
    let transport = match Transport::new(verbs, &settings.transport, own.name, token) {
        Ok(transport) => transport,
        Err(fault) => {
            let is_shortage = matches!(fault, Fault::Device(error) if error.is_shortage());
            let reporter = if is_shortage { report::warn } else { report::warn_once_per_host };
            return step_aside(&format!("{fault}. {}", fault.remedy()), reporter, &settings);
        }
    };

    warn_of_missing_ports(&survey, &settings);
    let plan = transport.plan();
    report::verbose(|| {
        let queues = settings::receive_queues_text(&plan.config.queues);
        format!("receive queues as fitted to the device and the memlock limit: {queues}")
    });
    report::verbose(|| {
        format!("eager limit on this device: {}", settings.module.eager_limit_at(speed))
    });
    let registrations = Registrations::new(for_cache, plan, parameters::leave_pinned());
    report::verbose(|| format!("registration cache: {}", registrations.describe()));
    let (descriptors, on_error, added, is_stopped) = Default::default();
    let state = Arc::new(State {
        transport,
        registrations,
        yielding: Yielding::new(speed),
        descriptors,
        on_error,
        added,
        session_lock: SessionLock::await_release(),
        is_fault_tolerant: sys::runtime().is_fault_tolerant,
        is_stopped,
        settings,
    });
    module::describe(component, &state, speed);
    modex::publish(state.transport.modex_entry());
    State::replace(Some(Arc::clone(&state)));
    if let Err(error) = helper::start(state, waiter) {
        report::die(&format!("cannot start the helper thread: {error}"));
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the plug-in is never unloaded.
    AT_EXIT.call_once(|| unsafe { _ = libc::atexit(stop_at_exit) });
    true
}

/// While MPI_T is open, `MPI_Finalize` leaves the module running, and a tool may never close it.
extern "C" fn stop_at_exit() {
    if !report::is_forked_child() && sys::runtime().is_finalized {
        guard(stop::stop);
    }
}

fn describe_settings(settings: &Settings) {
    if report::own_process().is_verbose {
        let effective = settings.effective.iter().map(ToString::to_string);
        let ignored = settings::ignored(parameters::all_given().into_keys());
        report::lines(&effective.chain(ignored).collect::<Vec<_>>());
    }
}

fn describe_ports(survey: &Survey) {
    for finding in &survey.ports {
        report::verbose(|| match &finding.verdict {
            Ok(capabilities) => format!("using {}", capabilities.port),
            Err(reason) => format!("not using {}: {reason}", finding.name),
        });
        for quirk in &finding.quirks {
            report::verbose(|| format!("{}: {quirk}", finding.name));
        }
    }
}

fn warn_of_missing_ports(survey: &Survey, settings: &Settings) {
    let host = report::own_process().host;
    for Finding { name, verdict, .. } in survey.ports.iter().filter(|it| it.was_candidate) {
        if let Some(reason) = verdict.as_ref().err().filter(|reason| reason.is_failure()) {
            reporter(reason)(&format!("{host} does without {name}: {reason}. {}", reason.remedy()));
        }
    }
    if settings.warn_nonexistent_if && !survey.unmatched.is_empty() {
        let names = survey.unmatched.join(" or ");
        let it = "btl_verbs_if_include or btl_verbs_if_exclude";
        report::warn_once_per_host(&format!("{host} has no port named {names}, which {it} lists"));
    }
}

type Reporter = fn(&str);

/// A host with no working port is no news.
const QUIETLY: Reporter = |text| report::verbose(|| text.into());

fn reporter(reason: &Unusable) -> Reporter {
    match reason {
        Unusable::Device(error) if error.is_shortage() => report::warn,
        _ if reason.is_failure() || reason.setting().is_some() => report::warn_once_per_host,
        _ => QUIETLY,
    }
}

/// The reason that matters most: a failure, or else a setting.
fn why_no_port(survey: &Survey) -> (String, Reporter) {
    let reasons = survey.ports.iter().filter_map(|it| Some((&it.name, it.verdict.as_ref().err()?)));
    let first = reasons.min_by_key(|(_, it)| (!it.is_failure(), it.setting().is_none()));
    let Some((name, reason)) = first else { return ("there is no RDMA device".into(), QUIETLY) };
    let setting = reason.setting().map(|name| format!(" (btl_verbs_{name})")).unwrap_or_default();
    (format!("{name}: {reason}{setting}. {}", reason.remedy()), reporter(reason))
}

fn step_aside(reason: &str, reporter: Reporter, settings: &Settings) -> bool {
    let text = format!("RDMA cannot be used on {}: {reason}", report::own_process().host);
    if settings.require {
        report::die(&format!("btl_verbs_require is set, but {text}"));
    }
    reporter(&text);
    false
}
