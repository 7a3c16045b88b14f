//! The connection manager's record of one queue pair.

use super::*;

/// A step is resent after as long again as it has waited, within these bounds.
const MIN_RESEND: Duration = Duration::from_millis(100);
const MAX_RESEND: Duration = Duration::from_secs(2);

pub(super) struct Connection<F: Fabric> {
    pub handle: F::Connection,
    /// Until the peer has answered. Then its endpoint has it.
    pub qp: Option<Unconnected<F>>,
    pub is_stopped: bool,
    pub id: QpId,
    pub claim: Claim,
    /// What every step of this end says, but for its kind.
    pub message: CmMessage,
    /// What its endpoint's count was when it was made.
    pub revivals: u32,
    /// How long the handshake has gone unanswered.
    pub waited: Duration,
    /// A process's connection to itself has two ends in one role.
    pub is_own_passive_end: bool,
    /// What its endpoint last said of its use, and when that was news.
    pub uses: u64,
    pub last_used: Duration,
    pub evicted: Option<Duration>,
}

impl<F: Fabric> Connection<F> {
    /// Whether a step other than a request is about this queue pair.
    pub fn is_meant_by(&self, step: &CmMessage) -> bool {
        match step.answers.get() {
            0 => self.message.answers == step.serial && step.serial != 0,
            serial => self.message.serial == serial,
        }
    }

    /// How long to wait before the last step is sent again.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.waited.clamp(MIN_RESEND, MAX_RESEND);
        self.waited += pause;
        pause
    }

    pub fn step(&self, kind: CmKind) -> PrivateData {
        CmMessage { kind, ..self.message }.encode()
    }

    /// Takes the peer's request or reply, and the smaller of each limit.
    pub fn agree(&mut self, peer: &CmMessage) -> (Unconnected<F>, QpAttributes) {
        let qp = self.qp.take().expect("a queue pair is connected once");
        self.message = self.message.in_answer_to(peer);
        let attributes = QpAttributes {
            remote_number: peer.qp.number.get(),
            local_psn: self.message.first_psn(),
            remote_psn: peer.first_psn(),
            mtu_bytes: self.message.qp.mtu_bytes().min(peer.qp.mtu_bytes()),
            read_depth: self.message.qp.read_depth.min(peer.qp.read_depth),
        };
        (qp, attributes)
    }
}
