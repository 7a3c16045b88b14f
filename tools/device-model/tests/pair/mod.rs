//! Two devices with one connection and one registered buffer each.

use device_model::*;

pub const BUFFER_BYTES: u32 = 32_768;
pub const SEND_DEPTH: u32 = 8;

pub struct End {
    pub device: Device<HeapMemory, Outbox>,
    pub cq: CqId,
    pub qp: QpId,
    pub srq: Option<SrqId>,
    pub address: u64,
    pub key: u32,
}

impl End {
    pub fn new(profile: Profile, lid: Lid, shape: impl Fn(&mut End, &mut QpSpec)) -> Self {
        let mut device = Device::new(profile, lid, 1, HeapMemory::default(), Outbox::default());
        let address = device.memory_mut().allocate(BUFFER_BYTES as usize);
        let key = device.register(Region::new(address, BUFFER_BYTES.into(), Access::ALL)).unwrap();
        let cq = device.create_cq(16).unwrap();
        let mut spec = QpSpec {
            send_cq: cq,
            receive_cq: cq,
            send_depth: SEND_DEPTH,
            receive_depth: 32,
            send_sges: profile.max_sges,
            receive_sges: profile.max_sges,
            inline_bytes: profile.max_inline_bytes.min(64),
            ..QpSpec::default()
        };
        let mut end = Self { device, cq, qp: QpId(0), srq: None, address, key };
        shape(&mut end, &mut spec);
        end.qp = end.device.create_qp(spec).unwrap();
        end
    }

    pub fn toward(&self) -> QpAttributes {
        let reads = self.device.profile().max_reads;
        QpAttributes {
            remote_lid: self.device.lid(),
            remote_qp: self.qp,
            max_reads: reads,
            max_remote_reads: reads,
            ..QpAttributes::default()
        }
    }

    pub fn sge(&self, offset: u64, length: u32) -> Sge {
        Sge { address: self.address + offset, length, key: self.key }
    }

    pub fn remote(&self, offset: u64) -> Remote {
        Remote { address: self.address + offset, key: self.key }
    }

    pub fn bytes(&mut self, offset: u64, length: usize) -> &mut [u8] {
        self.device.memory_mut().bytes_mut(self.address + offset, length)
    }

    /// Posts a signaled request on the start of the buffer.
    pub fn post(&mut self, id: u64, operation: Operation, length: u32) -> Result<(), Error> {
        let sges = [self.sge(0, length)];
        self.device.post_send(self.qp, &SendRequest::new(id, operation, Payload::Registered(&sges)))
    }

    pub fn post_receive(&mut self, id: u64, length: u32) {
        self.device.post_receive(self.qp, id, &[self.sge(0, length)]).unwrap();
    }

    pub fn outcomes(&mut self) -> Vec<(u64, Status)> {
        std::iter::from_fn(|| self.device.poll_cq(self.cq))
            .map(|done| (done.id, done.status))
            .collect()
    }

    pub fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.device.next_event()).collect()
    }

    /// Steps once and delivers what that sends. Returns whether anything happened.
    pub fn step_toward(&mut self, other: &mut End) -> bool {
        let worked = self.device.has_work();
        self.device.step();
        let packets = std::mem::take(&mut self.device.wire_mut().packets);
        packets.iter().for_each(|packet| other.device.receive(&packet.header, &packet.payload));
        worked || !packets.is_empty()
    }
}

pub fn unconnected(profile: Profile) -> (End, End) {
    (End::new(profile, 1, |_, _| ()), End::new(profile, 2, |_, _| ()))
}

/// Connects the ends; the first is active, and `adjust` changes its attributes.
pub fn connect(a: &mut End, b: &mut End, adjust: impl Fn(&mut QpAttributes)) {
    let mut attributes = b.toward();
    adjust(&mut attributes);
    a.device.connect_qp(a.qp, &attributes).unwrap();
    b.device.connect_qp(b.qp, &QpAttributes { passive: true, ..a.toward() }).unwrap();
}

pub fn connected(profile: Profile) -> (End, End) {
    let (mut a, mut b) = unconnected(profile);
    connect(&mut a, &mut b, |_| ());
    (a, b)
}

pub fn settle(a: &mut End, b: &mut End) {
    let went_idle = (0..1000).any(|_| !(a.step_toward(b) | b.step_toward(a)));
    assert!(went_idle, "the devices never went idle");
}
