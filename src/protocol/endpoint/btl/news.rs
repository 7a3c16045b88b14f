//! What the user is told of recoveries: a line for each rail, however many peers it has.

use super::*;

/// Silent peers are found out one by one, so a rail's later recoveries get no line for this long.
const QUIET: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct News {
    untold: Vec<RailNews>,
    told_ns: [Option<u64>; MAX_RAILS],
    /// Whether a connection has left the rail since its last failback.
    was_left: [bool; MAX_RAILS],
}

impl<F: Fabric, C: Client> Btl<F, C> {
    pub fn note_reconnect(
        &mut self,
        (rail, new_rail): (usize, usize),
        fault: Fault,
        since_ns: u64,
    ) {
        let (now_ns, News { told_ns, was_left, .. }) = (self.host().now_ns(), &mut self.news);
        let has_just_left = new_rail != rail && !mem::replace(&mut was_left[rail], true);
        if has_just_left || told_ns[rail].is_none_or(|it| Duration::from_nanos(now_ns - it) > QUIET)
        {
            told_ns[rail] = Some(now_ns);
            let pause = Duration::from_nanos(now_ns - since_ns);
            self.tell(RailNews::Reconnected { rail, fault, pause, new_rail });
        }
    }

    pub fn note_failback(&mut self, rail: usize) {
        self.counters.failbacks += 1;
        if mem::take(&mut self.news.was_left[rail]) {
            self.tell(RailNews::FailedBack { rail });
        }
    }

    pub fn take_news(&mut self) -> Vec<RailNews> {
        mem::take(&mut self.news.untold)
    }

    fn tell(&mut self, news: RailNews) {
        self.news.untold.push(news);
        self.wake_helper();
    }
}
