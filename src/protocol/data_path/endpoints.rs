//! The table of endpoints. One that is never used is only a handle.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::protocol::endpoint::{Client, Endpoint, EndpointHandle};
use crate::protocol::fabric::Fabric;
use crate::protocol::ids::{EndpointId, MAX_ENDPOINTS};
use crate::protocol::wire::modex::Name;

/// Indexing is for endpoints that are known to have been used.
pub struct Endpoints<F: Fabric, C: Client> {
    used: Vec<Option<Box<Endpoint<F, C>>>>,
    handles: Vec<Arc<EndpointHandle<F>>>,
    by_name: FxHashMap<Name, EndpointId>,
}

impl<F: Fabric, C: Client> Endpoints<F, C> {
    pub fn new() -> Self {
        Self { used: Vec::new(), handles: Vec::new(), by_name: FxHashMap::default() }
    }

    pub fn find(&self, name: Name) -> Option<EndpointId> {
        self.by_name.get(&name).copied()
    }

    pub fn find_or_add(&mut self, name: Name) -> &Arc<EndpointHandle<F>> {
        let id = *self.by_name.entry(name).or_insert_with(|| {
            assert!(self.handles.len() < MAX_ENDPOINTS, "too many peers");
            let id = EndpointId(self.handles.len() as u32);
            self.handles.push(Arc::new(EndpointHandle::new(id, name)));
            self.used.push(None);
            id
        });
        &self.handles[id.0 as usize]
    }

    #[inline(always)]
    pub fn get(&mut self, id: EndpointId) -> Option<&mut Endpoint<F, C>> {
        self.used.get_mut(id.0 as usize)?.as_deref_mut()
    }

    #[inline(always)]
    pub fn get_or_create(&mut self, id: EndpointId) -> &mut Endpoint<F, C> {
        #[cold]
        fn create<F: Fabric, C: Client>(handle: &Arc<EndpointHandle<F>>) -> Box<Endpoint<F, C>> {
            Box::new(Endpoint::new(Arc::clone(handle)))
        }
        self.used[id.0 as usize].get_or_insert_with(|| create(&self.handles[id.0 as usize]))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Endpoint<F, C>> {
        self.used.iter().filter_map(Option::as_deref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Endpoint<F, C>> {
        self.used.iter_mut().filter_map(Option::as_deref_mut)
    }
}

impl<F: Fabric, C: Client> Index<EndpointId> for Endpoints<F, C> {
    type Output = Endpoint<F, C>;

    #[inline(always)]
    fn index(&self, id: EndpointId) -> &Endpoint<F, C> {
        self.used[id.0 as usize].as_ref().expect("the endpoint has been used")
    }
}

impl<F: Fabric, C: Client> IndexMut<EndpointId> for Endpoints<F, C> {
    #[inline(always)]
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint<F, C> {
        self.used[id.0 as usize].as_mut().expect("the endpoint has been used")
    }
}
