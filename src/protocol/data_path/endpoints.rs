//! The table of endpoints. One that is never used is only a handle.

use super::*;

#[derive_where(Default)]
pub(super) struct Endpoints<F: Fabric, C: Client> {
    used: Vec<Option<Box<Endpoint<F, C>>>>,
    handles: Vec<Handle<F>>,
    by_name: FxHashMap<Name, EndpointId>,
}

impl<F: Fabric, C: Client> Endpoints<F, C> {
    pub fn find_or_add(&mut self, name: Name) -> EndpointId {
        *self.by_name.entry(name).or_insert_with(|| {
            assert!(self.handles.len() < MAX_ENDPOINTS, "too many peers");
            let id = EndpointId(self.handles.len() as u32);
            self.handles.push(Arc::new(EndpointHandle { fast_path: OnceLock::new(), id, name }));
            self.used.push(None);
            id
        })
    }

    pub fn handle(&self, id: EndpointId) -> &Handle<F> {
        &self.handles[id.0 as usize]
    }

    pub fn if_used(&mut self, id: EndpointId) -> Option<&mut Endpoint<F, C>> {
        self.used.get_mut(id.0 as usize)?.as_deref_mut()
    }

    #[inline(always)]
    pub fn get(&mut self, id: EndpointId) -> &mut Endpoint<F, C> {
        self.used[id.0 as usize].get_or_insert_with(|| Endpoint::new(&self.handles[id.0 as usize]))
    }

    pub fn of(&mut self, qp: QpId) -> &mut Endpoint<F, C> {
        self.get(qp.endpoint())
    }

    pub fn qp(&mut self, id: QpId) -> Option<&mut Qp<F>> {
        self.if_used(id.endpoint())?.qp(id)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Endpoint<F, C>> {
        self.used.iter_mut().filter_map(Option::as_deref_mut)
    }
}
