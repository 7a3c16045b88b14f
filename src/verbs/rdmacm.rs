//! Carries handshakes in the private data of rdma_cm, which finds routes and repeats lost steps.
//!
//! The queue pairs are ours rather than librdmacm's, so that they take our MTU and timers. On
//! iWARP the kernel connects them itself.

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::{mem, ptr};

use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use rustc_hash::FxHashMap;

use super::connector::Connector;
use super::fabric::{Origin, ReplyTo, Verbs};
use super::queue_pair::{Change, OwnedQp};
use super::rail::{ENDLESS_RNR_RETRY, Rail};
use super::survey::Unusable;
use super::sys::{self, check, created, literal};
use crate::lock::Lock;
use crate::protocol::fabric::{AsyncEvent, PRIVATE_DATA_BYTES, PrivateData, QpAttributes};
use crate::protocol::fault::{DeviceError, Fault};
use crate::protocol::wire::modex::{Link, Port};

/// Requests that may wait for an answer. The kernel lowers this to its own limit.
const BACKLOG: i32 = 1 << 16;

/// rdma_cm picks a free port at random from a table of its own. Soft-iWARP then needs the same one of
/// TCP, where any program may have it.
const MAX_LISTEN_TRIES: usize = 256;

/// For finding an address or a route: long enough to outlast a brief outage.
const RESOLVE_TIMEOUT_MS: i32 = 10_000;

/// Why InfiniBand's connection manager rejects a request for a port on which nobody listens.
const INVALID_SERVICE_ID: i32 = 8;

struct EventChannel(*mut rdma_event_channel);

// SAFETY: librdmacm is thread safe, and the pointer never changes.
unsafe impl Send for EventChannel {}
// SAFETY: as for `Send`.
unsafe impl Sync for EventChannel {}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: its identifiers kept it alive, and are gone.
        unsafe { rdma_destroy_event_channel(self.0) };
    }
}

/// What an identifier's events mean.
#[derive(Clone, Copy)]
enum Role {
    Listening,
    /// Finding the address and then the route, after which `request` goes out.
    Resolving {
        context: u64,
        request: PrivateData,
    },
    /// The request is out, and unanswered.
    Requesting {
        context: u64,
    },
    /// The passive side has answered, or the active side has been accepted.
    Joined {
        context: u64,
    },
    /// Nobody wants its events.
    Idle,
}

/// An identifier's context. It outlives the identifier, whose destruction waits for its events to
/// be acknowledged.
struct State {
    rail: Arc<Rail>,
    role: Lock<Role>,
    queue_pair: Option<Arc<OwnedQp>>,
}

impl State {
    /// # Safety
    ///
    /// `id` is the live identifier whose context this is.
    unsafe fn request(&self, id: *mut rdma_cm_id, step: &PrivateData) -> Result<(), DeviceError> {
        let mut parameters = self.parameters(step, self.rail.read_depth);
        // SAFETY: the caller's promise, and the parameters point into `step`.
        check("rdma_connect", unsafe { rdma_connect(id, &mut parameters) })
    }

    /// The result points into `step`.
    fn parameters(&self, step: &PrivateData, read_depth: u8) -> rdma_conn_param {
        let queue_pair = self.queue_pair.as_ref().expect("only a queue pair is connected");
        rdma_conn_param {
            private_data: step.as_ptr().cast(),
            private_data_len: PRIVATE_DATA_BYTES as u8,
            responder_resources: read_depth,
            initiator_depth: read_depth,
            flow_control: 0,
            retry_count: self.rail.options.retry_count,
            rnr_retry_count: ENDLESS_RNR_RETRY,
            // SAFETY: the queue pair is live.
            srq: unsafe { !(*queue_pair.raw()).srq.is_null() }.into(),
            qp_num: queue_pair.number(),
        }
    }
}

/// A listener, a request or a connection. Dropping a request rejects it.
pub struct Id {
    raw: *mut rdma_cm_id,
    state: Arc<State>,
    _channel: Arc<EventChannel>,
}

// SAFETY: librdmacm is thread safe, and the pointer never changes.
unsafe impl Send for Id {}
// SAFETY: as for `Send`.
unsafe impl Sync for Id {}

impl Id {
    /// # Safety
    ///
    /// `raw` is a live identifier on `channel` that nothing else owns.
    unsafe fn adopt(raw: *mut rdma_cm_id, channel: &Arc<EventChannel>, state: State) -> Self {
        let state = Arc::new(state);
        // SAFETY: the caller's promise.
        unsafe { (*raw).context = Arc::as_ptr(&state).cast_mut().cast() };
        Self { raw, state, _channel: Arc::clone(channel) }
    }

    fn new(channel: &Arc<EventChannel>, state: State) -> Result<Self, DeviceError> {
        let mut raw = ptr::null_mut();
        let space = rdma_port_space::RDMA_PS_TCP;
        // SAFETY: the channel is live, and the new identifier is ours alone.
        let id = unsafe {
            check("rdma_create_id", rdma_create_id(channel.0, &mut raw, ptr::null_mut(), space))?;
            Self::adopt(raw, channel, state)
        };
        // This marks the handshake's own packets, and on iWARP is the only way to mark any. On
        // InfiniBand it would ask for a class of service instead.
        let rail = &id.state.rail;
        if let Some(mut class) = rail.options.traffic_class
            && rail.port.link != Link::InfiniBand
        {
            let (level, option) = (sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_TOS);
            // SAFETY: the identifier is live, and the option is one byte.
            let status = unsafe { rdma_set_option(raw, level, option, (&raw mut class).cast(), 1) };
            check("rdma_set_option", status)?;
        }
        Ok(id)
    }

    fn as_raw(&self) -> *mut rdma_cm_id {
        self.raw
    }

    pub fn accept(
        &mut self,
        queue_pair: &Arc<OwnedQp>,
        context: u64,
        attributes: &QpAttributes,
        reply: &PrivateData,
    ) -> Result<(), DeviceError> {
        let state = Arc::new(State {
            rail: Arc::clone(&self.state.rail),
            role: Lock::new(Role::Joined { context }),
            queue_pair: Some(Arc::clone(queue_pair)),
        });
        // SAFETY: the identifier is live, and has no events before it is accepted.
        unsafe { (*self.raw).context = Arc::as_ptr(&state).cast_mut().cast() };
        self.state = state;
        self.make_ready(queue_pair, attributes)?;
        let mut parameters = self.state.parameters(reply, attributes.read_depth);
        // SAFETY: the identifier is live, and the parameters point into `reply`.
        check("rdma_accept", unsafe { rdma_accept(self.raw, &mut parameters) })
    }

    pub fn reject(self, reply: &PrivateData) {
        // SAFETY: the identifier is live, and that is the reply's length.
        unsafe { rdma_reject(self.raw, reply.as_ptr().cast(), PRIVATE_DATA_BYTES as u8) };
    }

    pub fn establish(
        &self,
        queue_pair: &OwnedQp,
        attributes: &QpAttributes,
    ) -> Result<(), DeviceError> {
        if self.state.rail.port.link == Link::Iwarp {
            return Ok(());
        }
        self.make_ready(queue_pair, attributes)?;
        // SAFETY: the identifier is live.
        check("rdma_establish", unsafe { rdma_establish(self.raw) })
    }

    /// Tells the other side of a connection that it is over, and ignores all later events.
    pub fn disconnect(&self) {
        if let Role::Joined { .. } = mem::replace(&mut *self.state.role.lock(), Role::Idle) {
            // SAFETY: the identifier is live.
            unsafe { rdma_disconnect(self.raw) };
        }
    }

    pub fn ignore_events(&self) {
        *self.state.role.lock() = Role::Idle;
    }

    /// Takes the route, numbers and partition from rdma_cm, and everything else from the rail.
    fn make_ready(
        &self,
        queue_pair: &OwnedQp,
        attributes: &QpAttributes,
    ) -> Result<(), DeviceError> {
        let rail = &self.state.rail;
        let receiving = self.suggested(IBV_QPS_RTR)?;
        if rail.port.link == Link::Iwarp {
            return queue_pair.apply(receiving);
        }
        let attributes = QpAttributes {
            remote_number: receiving.attributes.dest_qp_num,
            remote_psn: receiving.attributes.rq_psn,
            local_psn: self.suggested(IBV_QPS_RTS)?.attributes.sq_psn,
            ..*attributes
        };
        let mut change = rail.ready_to_receive(receiving.attributes.ah_attr, &attributes);
        change.attributes.pkey_index = self.suggested(IBV_QPS_INIT)?.attributes.pkey_index;
        change.mask |= ibv_qp_attr_mask::IBV_QP_PKEY_INDEX;
        queue_pair.apply(change)?;
        queue_pair.apply(rail.ready_to_send(&attributes))
    }

    fn suggested(&self, state: ibv_qp_state::Type) -> Result<Change, DeviceError> {
        let mut change = Change::to(state);
        let mut mask = 0;
        // SAFETY: the identifier is live, and both results are writable.
        let status = unsafe { rdma_init_qp_attr(self.raw, &mut change.attributes, &mut mask) };
        check("rdma_init_qp_attr", status)?;
        // The answer need not repeat the state that was asked about.
        change.attributes.qp_state = state;
        change.mask = ibv_qp_attr_mask(mask as u32);
        Ok(change)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the identifier is ours, and this thread holds no unacknowledged event of it.
        unsafe { rdma_destroy_id(self.raw) };
    }
}

/// A process's rdma_cm channel, with a listener for each rail that uses it.
pub struct Manager {
    channel: Arc<EventChannel>,
    listeners: Vec<Id>,
    /// Requests that have not ended, by the address of their identifier. On iWARP, destroying one
    /// blocks until the peer answers, so one that its owner gave up is kept until then.
    requests: FxHashMap<usize, Arc<Id>>,
    connector: Connector,
}

impl Manager {
    pub fn open() -> Result<Self, DeviceError> {
        // SAFETY: the call takes nothing.
        let raw = created("rdma_create_event_channel", unsafe { rdma_create_event_channel() })?;
        let channel = Arc::new(EventChannel(raw));
        let connector = Connector::new()?;
        Ok(Self { channel, listeners: Vec::new(), requests: FxHashMap::default(), connector })
    }

    pub fn event_fds(&self) -> [RawFd; 2] {
        // SAFETY: the channel is live.
        [unsafe { (*self.channel.0).fd }, self.connector.event_fd()]
    }

    /// Listens on the rail's address, and says on which port.
    pub fn listen(&mut self, rail: &Arc<Rail>) -> Result<u16, Unusable> {
        let further_tries = if rail.options.listen_port == 0 { MAX_LISTEN_TRIES - 1 } else { 0 };
        for _ in 0..further_tries {
            match self.try_listen(rail) {
                Err(Unusable::Device(DeviceError { errno: libc::EADDRINUSE, .. })) => {}
                outcome => return outcome,
            }
        }
        self.try_listen(rail)
    }

    fn try_listen(&mut self, rail: &Arc<Rail>) -> Result<u16, Unusable> {
        let role = Lock::new(Role::Listening);
        let id = Id::new(&self.channel, State { rail: Arc::clone(rail), role, queue_pair: None })?;
        let mut address =
            SocketAddress::new(rail.netdev_index, &rail.port, rail.options.listen_port)?;
        // SAFETY: the identifier is live, and binding gives it an open context or none.
        let port = unsafe {
            check("rdma_bind_addr", rdma_bind_addr(id.raw, address.as_mut_ptr()))?;
            if !rail.device.is((*id.raw).verbs) || (*id.raw).port_num != rail.port.number {
                return Err(Unusable::SharedAddress);
            }
            check("rdma_listen", rdma_listen(id.raw, BACKLOG))?;
            u16::from_be(rdma_get_src_port(id.raw))
        };
        self.listeners.push(id);
        Ok(port)
    }

    pub fn connect(
        &mut self,
        rail: &Arc<Rail>,
        queue_pair: &Arc<OwnedQp>,
        context: u64,
        to: &Port,
        request: &PrivateData,
    ) -> Result<Arc<Id>, DeviceError> {
        let state = State {
            rail: Arc::clone(rail),
            role: Lock::new(Role::Resolving { context, request: *request }),
            queue_pair: Some(Arc::clone(queue_pair)),
        };
        let id = Arc::new(Id::new(&self.channel, state)?);
        let mut from = SocketAddress::new(rail.netdev_index, &rail.port, 0)?;
        let mut to = SocketAddress::new(rail.netdev_index, to, to.service.get() as u16)?;
        // SAFETY: the identifier is live, and both addresses are whole.
        let status = unsafe {
            rdma_resolve_addr(id.raw, from.as_mut_ptr(), to.as_mut_ptr(), RESOLVE_TIMEOUT_MS)
        };
        check("rdma_resolve_addr", status)?;
        if rail.port.link == Link::Iwarp {
            self.requests.insert(id.raw.addr(), Arc::clone(&id));
        }
        Ok(id)
    }

    /// Stops listening on a rail, and drops the requests that their owners have given up.
    pub fn forget(&mut self, rail: usize) {
        self.listeners.retain(|id| id.state.rail.index != rail);
        self.requests.retain(|_, id| id.state.rail.index != rail);
    }

    /// Handles one event, if one is waiting.
    pub fn serve(&mut self) -> Option<AsyncEvent<Verbs>> {
        if let Some((address, error)) = self.connector.next_failure() {
            let role =
                mem::replace(&mut *self.requests.remove(&address)?.state.role.lock(), Role::Idle);
            let Role::Requesting { context } = role else { return None };
            return Some(AsyncEvent::Broken { context, fault: connect_fault(error) });
        }
        let mut event = ptr::null_mut();
        // SAFETY: the channel is live and does not block. Until the event is acknowledged, its
        // identifier cannot be destroyed, and so keeps the `State` that is its context. A request's
        // new identifier starts with its listener's context.
        let (id, is_requesting, meaning) = unsafe {
            if rdma_get_cm_event(self.channel.0, &mut event) != 0 {
                return None;
            }
            let id = (*event).id;
            let state = &*(*id).context.cast::<State>();
            let meaning = self.interpret(&*event, state);
            let is_requesting =
                matches!(*state.role.lock(), Role::Resolving { .. } | Role::Requesting { .. });
            rdma_ack_cm_event(event);
            (id, is_requesting, meaning)
        };
        if !is_requesting {
            self.requests.remove(&id.addr());
        }
        meaning
    }

    /// # Safety
    ///
    /// The event is not yet acknowledged, and `state` is its identifier's context.
    unsafe fn interpret(&self, event: &rdma_cm_event, state: &State) -> Option<AsyncEvent<Verbs>> {
        let rail = state.rail.index;
        // SAFETY: the library has a literal for every number.
        let name = unsafe { literal(rdma_event_str(event.event)) };
        let fault = Fault::Event { event: name, status: event.status };
        // SAFETY: the caller's promise.
        let data = unsafe { private_data(event) };
        let broken = |context, fault| (Role::Idle, Some(AsyncEvent::Broken { context, fault }));
        let mut role = state.role.lock();
        let (next, meaning) = match (*role, event.event) {
            (_, RDMA_CM_EVENT_DEVICE_REMOVAL) => {
                (Role::Idle, Some(AsyncEvent::RailLost { rail, fault: Fault::DeviceLost(name) }))
            }
            (_, RDMA_CM_EVENT_CONNECT_REQUEST) => {
                let idle = Lock::new(Role::Idle);
                let state = State { rail: Arc::clone(&state.rail), role: idle, queue_pair: None };
                // SAFETY: a request's identifier is new, and ours to destroy.
                let id = unsafe { Id::adopt(event.id, &self.channel, state) };
                let reply_to = Some(ReplyTo(Origin::Rdmacm(id)));
                return Some(AsyncEvent::Handshake { rail, reply_to, data });
            }
            (Role::Listening | Role::Idle, _)
            | (_, RDMA_CM_EVENT_ADDR_CHANGE | RDMA_CM_EVENT_TIMEWAIT_EXIT) => return None,
            (Role::Resolving { context, .. }, RDMA_CM_EVENT_ADDR_RESOLVED) => {
                // SAFETY: the identifier is live.
                let status = unsafe { rdma_resolve_route(event.id, RESOLVE_TIMEOUT_MS) };
                broken(context, check("rdma_resolve_route", status).err()?.into())
            }
            (Role::Resolving { context, request }, RDMA_CM_EVENT_ROUTE_RESOLVED) => {
                let sent = match self.requests.get(&event.id.addr()).cloned() {
                    Some(id) if state.rail.corrected.connect_blocks => {
                        // SAFETY: the closure keeps the identifier and its state.
                        let send = move || unsafe { id.state.request(id.as_raw(), &request) };
                        self.connector.start(event.id.addr(), send)
                    }
                    // SAFETY: the caller's promise.
                    _ => unsafe { state.request(event.id, &request) },
                };
                sent.map_or_else(
                    |it| broken(context, connect_fault(it)),
                    |()| (Role::Requesting { context }, None),
                )
            }
            // iWARP has no third step, so there an accepted connection is already established.
            (
                Role::Requesting { context },
                RDMA_CM_EVENT_CONNECT_RESPONSE | RDMA_CM_EVENT_ESTABLISHED,
            ) => (
                Role::Joined { context },
                Some(AsyncEvent::Handshake { rail, reply_to: None, data }),
            ),
            // The kernel's own rejections carry nothing, or zeroes.
            (Role::Requesting { .. }, RDMA_CM_EVENT_REJECTED)
                if data != [0; PRIVATE_DATA_BYTES] =>
            {
                (Role::Idle, Some(AsyncEvent::Handshake { rail, reply_to: None, data }))
            }
            // A full backlog has another reason. iWARP's drivers do not agree on how to tell the two.
            (Role::Requesting { context }, RDMA_CM_EVENT_REJECTED)
                if event.status == INVALID_SERVICE_ID =>
            {
                broken(context, Fault::NotListening)
            }
            (Role::Joined { context }, RDMA_CM_EVENT_ESTABLISHED) => {
                return Some(AsyncEvent::Established { context });
            }
            (Role::Joined { context }, RDMA_CM_EVENT_DISCONNECTED) => {
                return Some(AsyncEvent::Disconnected { context });
            }
            (
                Role::Resolving { context, .. }
                | Role::Requesting { context }
                | Role::Joined { context },
                _,
            ) => broken(context, fault),
        };
        *role = next;
        meaning
    }
}

/// Soft-iWARP makes its TCP connection inside the call.
fn connect_fault(error: DeviceError) -> Fault {
    if error.errno == libc::ECONNREFUSED { Fault::NotListening } else { error.into() }
}

/// The event's private data, zero-padded or cut to size.
///
/// # Safety
///
/// The event is not yet acknowledged.
unsafe fn private_data(event: &rdma_cm_event) -> PrivateData {
    let mut bytes = [0; PRIVATE_DATA_BYTES];
    // SAFETY: both halves of the union begin with the data and its length, zero if there is none.
    unsafe {
        let data = event.param.conn.private_data.cast::<u8>();
        let length = usize::from(event.param.conn.private_data_len).min(PRIVATE_DATA_BYTES);
        if !data.is_null() {
            data.copy_to_nonoverlapping(bytes.as_mut_ptr(), length);
        }
    }
    bytes
}

/// An IP address and port, as C takes them.
pub enum SocketAddress {
    V4(libc::sockaddr_in),
    V6(libc::sockaddr_in6),
}

impl SocketAddress {
    /// `netdev_index` is the scope of a link-local address.
    pub fn new(netdev_index: u32, port: &Port, service: u16) -> Result<Self, DeviceError> {
        let missing = DeviceError { call: "rdma_resolve_addr", errno: libc::EADDRNOTAVAIL };
        Ok(match port.address().ok_or(missing)? {
            IpAddr::V4(address) => Self::V4(libc::sockaddr_in {
                sin_family: libc::AF_INET as u16,
                sin_port: service.to_be(),
                sin_addr: libc::in_addr { s_addr: address.to_bits().to_be() },
                sin_zero: [0; 8],
            }),
            IpAddr::V6(address) => Self::V6(libc::sockaddr_in6 {
                sin6_family: libc::AF_INET6 as u16,
                sin6_port: service.to_be(),
                sin6_flowinfo: 0,
                sin6_addr: libc::in6_addr { s6_addr: address.octets() },
                sin6_scope_id: if address.is_unicast_link_local() { netdev_index } else { 0 },
            }),
        })
    }

    pub fn as_mut_ptr(&mut self) -> *mut libc::sockaddr {
        match self {
            Self::V4(address) => ptr::from_mut(address).cast(),
            Self::V6(address) => ptr::from_mut(address).cast(),
        }
    }
}
