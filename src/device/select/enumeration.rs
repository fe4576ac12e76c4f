//! Merges the adapters that the drivers list into numbered GPUs. One physical card may be an adapter of several APIs.
//! The variables that hide or renumber GPUs are applied here.
//!
//! An adapter is identified in four ways:
//!
//! - Its *index* numbers the physical cards, so all the adapters of one card share it.
//! - Its *selector*, such as `vulkan:1`, is its API and its position among that API's visible adapters.
//! - Its *id* is made from its API, model and PCI address, and so survives changes to the other cards.
//! - Its *slot* is its position in the backend's own list. CUDA calls that the device ordinal.

use std::cell::OnceCell;

use super::cuda::CudaState;
use super::environment::{CUDA_VISIBLE_DEVICES, Environment, VISIBLE_DEVICES, cpu_isa_or_best};
use super::selector::GPU_APIS;
use super::{Api, DeviceInfo, DeviceKind};
use crate::backend::adapter::Adapter;

/// An adapter that no environment variable hides, with its public description.
#[derive(Clone)]
pub(super) struct VisibleAdapter {
    pub info: DeviceInfo,
    pub adapter: Adapter,
}

/// The adapters of this machine, and what is needed to explain why a GPU is missing.
pub(super) struct Enumeration {
    /// Best first: by GPU index and then by API, with the adapters that have no index last.
    pub entries: Vec<VisibleAdapter>,
    /// The APIs whose adapters wgpu was asked to list.
    pub apis: Vec<Api>,
    pub cuda: CudaState,
    /// How many GPUs `CUDA_VISIBLE_DEVICES` hides from an API other than CUDA, such as Vulkan, which does list them.
    pub hidden_by_cuda: usize,
    /// How many GPUs `WGTENSOR_VISIBLE_DEVICES` hides.
    pub hidden_by_wgtensor: usize,
    /// The APIs that list a GPU, whether or not a variable hides it.
    pub apis_with_gpus: Vec<Api>,
}

/// The adapters of one physical card, best first.
pub(super) type Card = Vec<VisibleAdapter>;

/// Enumerates the adapters on demand, so that no driver is loaded before it is needed, and none is asked twice.
pub(super) struct Enumerator<'a> {
    pub environment: &'a Environment,
    cuda_driver: OnceCell<(CudaState, Vec<Adapter>)>,
    /// It holds `None` if CUDA's cards cannot be numbered without the other drivers.
    cuda_only: OnceCell<Option<Enumeration>>,
    all: OnceCell<Enumeration>,
}

impl<'a> Enumerator<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        Self { environment, cuda_driver: OnceCell::new(), cuda_only: OnceCell::new(), all: OnceCell::new() }
    }

    /// An enumerator that gives `all` and never loads a driver.
    #[cfg(test)]
    pub fn mock(environment: &'a Environment, all: Enumeration) -> Self {
        Self { cuda_only: OnceCell::from(None), all: OnceCell::from(all), ..Self::new(environment) }
    }

    #[cfg(test)]
    pub fn has_loaded_a_driver(&self) -> bool {
        self.cuda_driver.get().is_some() || self.all.get().is_some()
    }

    /// The adapters of every API. The first call loads every driver.
    pub fn all(&self) -> &Enumeration {
        self.all.get_or_init(|| {
            #[cfg(feature = "wgpu")]
            let (apis, adapters) = (crate::backend::wgpu::apis().collect(), crate::backend::wgpu::adapters());
            #[cfg(not(feature = "wgpu"))]
            let (apis, adapters) = (Vec::new(), Vec::new());
            let (cuda, cuda_adapters) = self.cuda_driver();
            let all = Enumeration::new(apis, cuda, [cuda_adapters, adapters].concat(), self.environment);
            for VisibleAdapter { info, .. } in &all.entries {
                log::debug!("found {info}, with the id {} and the driver {}", info.id, info.driver);
            }
            all
        })
    }

    /// At least CUDA's adapters. CUDA's cards are numbered first, so they have the same indices as in [`Self::all`].
    ///
    /// Another driver might crash or be slow to load, so none is loaded unless `WGTENSOR_VISIBLE_DEVICES` names a card
    /// that is not CUDA's.
    pub fn cuda(&self) -> &Enumeration {
        let cuda_only = self.cuda_only.get_or_init(|| {
            let (cuda, adapters) = self.cuda_driver();
            let mut visible = self.environment.visible.iter().flatten();
            (adapters.is_empty() || visible.all(|&index| index < adapters.len()))
                .then(|| Enumeration::new(Vec::new(), cuda, adapters, self.environment))
        });
        cuda_only.as_ref().unwrap_or_else(|| self.all())
    }

    /// [`Self::all`] if its drivers are already loaded, and otherwise [`Self::cuda`], which may load drivers itself.
    pub fn all_or_cuda(&self) -> &Enumeration {
        self.all.get().unwrap_or_else(|| self.cuda())
    }

    fn cuda_driver(&self) -> (CudaState, Vec<Adapter>) {
        self.cuda_driver.get_or_init(|| CudaState::of_this_machine(self.environment)).clone()
    }
}

impl Enumeration {
    pub fn new(apis: Vec<Api>, cuda: CudaState, adapters: Vec<Adapter>, environment: &Environment) -> Self {
        // A software adapter, such as lavapipe, is listed last and has no index. With `allow_software` it counts as a
        // GPU instead, so it gets an index and can be hidden like any other.
        let (mut gpus, software): (Vec<Card>, Vec<Card>) = cards(adapters)
            .into_iter()
            .partition(|card| environment.allow_software || kind(card) != DeviceKind::Software);
        let apis_with_gpus = gpus.iter().flatten().map(|entry| entry.info.api).collect();
        let hidden_by_cuda = cuda.hide(&mut gpus, environment);
        let present = gpus.len();
        if let Some(visible) = &environment.visible {
            gpus = visible.iter().filter_map(|&index| gpus.get(index).cloned()).collect();
        }
        let hidden_by_wgtensor = present.saturating_sub(gpus.len());
        for (index, card) in gpus.iter_mut().enumerate() {
            card.iter_mut().for_each(|entry| entry.info.index = Some(index));
        }
        let mut entries: Vec<VisibleAdapter> = gpus.into_iter().chain(software).flatten().collect();
        for api in GPU_APIS {
            // Each adapter now gets its real selector. Translation layers (`layered`) come after native drivers, so
            // that installing one does not change `vulkan:1`.
            let mut own: Vec<_> = entries.iter_mut().filter(|entry| entry.info.api == api).collect();
            // `cuda:1` is device 1 of other CUDA programs too, unless `WGTENSOR_VISIBLE_DEVICES` renumbers the cards.
            let by_slot = api == Api::Cuda && environment.visible.is_none();
            own.sort_by_key(|VisibleAdapter { adapter, .. }| {
                (adapter.kind == DeviceKind::Software, adapter.layered, by_slot.then_some(adapter.slot))
            });
            for (position, entry) in own.into_iter().enumerate() {
                entry.info.selector = format!("{}:{position}", api.keyword());
            }
        }
        Self { entries, apis, cuda, hidden_by_cuda, hidden_by_wgtensor, apis_with_gpus }
    }

    /// Each variable that hides GPUs, with how many.
    pub fn hiding_variables(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let counts = [(CUDA_VISIBLE_DEVICES, self.hidden_by_cuda), (VISIBLE_DEVICES, self.hidden_by_wgtensor)];
        counts.into_iter().filter(|&(_, count)| count > 0)
    }

    /// The description of each adapter, and then the CPU's.
    pub fn devices(&self) -> Vec<DeviceInfo> {
        self.entries.iter().map(|entry| entry.info.clone()).chain([DeviceInfo::cpu(cpu_isa_or_best())]).collect()
    }

    pub fn gpus(&self) -> impl Iterator<Item = &VisibleAdapter> {
        self.entries.iter().filter(|entry| entry.info.index.is_some())
    }
}

impl VisibleAdapter {
    /// Describes an adapter, with an id that none in `earlier` has. It has no index, and its id serves as its selector,
    /// until [`Enumeration::new`] assigns both. The adapter of an app's own wgpu device is not enumerated, and stays
    /// so.
    pub fn new(adapter: Adapter, earlier: &[Card]) -> Self {
        let id = unique_id(&adapter, earlier);
        let driver = format!("{} {}", adapter.driver, adapter.driver_version);
        let info = DeviceInfo {
            index: None,
            selector: id.clone(),
            id,
            name: adapter.name.clone(),
            api: adapter.api,
            kind: adapter.kind,
            driver: driver.trim().into(),
            memory: adapter.memory,
        };
        Self { info, adapter }
    }
}

/// Groups adapters into physical cards. CUDA's cards come first, then discrete before integrated, and then PCI order.
fn cards(mut adapters: Vec<Adapter>) -> Vec<Card> {
    forget_shared_addresses(&mut adapters);
    adapters.sort_by_key(|adapter| {
        let api = GPU_APIS.iter().position(|&api| api == adapter.api);
        (adapter.layered, api, adapter.address.is_none(), adapter.address.clone())
    });
    let mut cards: Vec<Card> = Vec::new();
    for adapter in adapters {
        let entry = VisibleAdapter::new(adapter, &cards);
        match cards.iter_mut().find(|card| is_same_card(&entry.adapter, card)) {
            Some(card) => card.push(entry),
            None => cards.push(vec![entry]),
        }
    }
    cards.sort_by_key(|card| {
        let cuda = adapters_of(card).find(|adapter| adapter.api == Api::Cuda);
        // The order of CUDA's cards must not depend on what the other drivers say.
        let address = cuda.or(adapters_of(card).find(|it| it.address.is_some())).and_then(|it| it.address.clone());
        (cuda.is_none(), kind(card) as u8, address.is_none(), address)
    });
    cards
}

pub(super) fn adapters_of(card: &Card) -> impl Iterator<Item = &Adapter> {
    card.iter().map(|entry| &entry.adapter)
}

fn kind(card: &Card) -> DeviceKind {
    card.first().map_or(DeviceKind::Software, |best| best.info.kind)
}

fn same_driver(a: &Adapter, b: &Adapter) -> bool {
    a.api == b.api && a.driver == b.driver
}

/// Whether two adapters name the same model. A translation layer may wrap the name: Dozen, Mesa's Vulkan driver on top
/// of DX12, reports `Microsoft Direct3D12 (<the card's name>)`.
fn same_name(a: &Adapter, b: &Adapter) -> bool {
    let wraps = |outer: &Adapter, inner: &Adapter| outer.layered && outer.name.ends_with(&format!("({})", inner.name));
    a.name == b.name || wraps(a, b) || wraps(b, a)
}

/// Clears each PCI address that one driver gives to several adapters, as DX12 does for identical cards. Such an address
/// cannot tell which card an adapter is.
fn forget_shared_addresses(adapters: &mut [Adapter]) {
    let is_shared = |adapter: &Adapter| {
        let twin = |other: &&Adapter| same_driver(adapter, other) && other.address == adapter.address;
        adapters.iter().filter(twin).count() > 1
    };
    let shared: Vec<bool> = adapters.iter().map(is_shared).collect();
    for (adapter, shared) in adapters.iter_mut().zip(shared) {
        adapter.address.take_if(|_| shared);
    }
}

/// Whether `adapter` is the same physical card as `card`, by PCI address, or else by model or name. Two adapters that
/// one driver lists are always two cards.
fn is_same_card(adapter: &Adapter, card: &Card) -> bool {
    let agrees = |other: &Adapter| match (&adapter.address, &other.address) {
        (Some(ours), Some(theirs)) => ours == theirs,
        // A PCI vendor number of 0 means that the API reports no model.
        _ if adapter.model.0 == 0 || other.model.0 == 0 => same_name(adapter, other),
        _ => adapter.model == other.model,
    };
    let software = adapter.kind == DeviceKind::Software || kind(card) == DeviceKind::Software;
    !software && adapters_of(card).all(|other| !same_driver(adapter, other) && agrees(other))
}

/// Makes an id from the API, the model and the PCI address, so that driver updates and other cards do not change it.
/// Only cards that these cannot tell apart get a suffix, such as `+1`.
fn unique_id(adapter: &Adapter, earlier: &[Card]) -> String {
    let mut id = format!("{}/", adapter.api.keyword());
    match adapter.model {
        (0, _) => id += &slug(&adapter.name),
        (vendor, device) => id += &format!("{vendor:04x}-{device:04x}"),
    }
    if let Some(address) = &adapter.address {
        id += &format!("@{}", address.to_ascii_lowercase());
    }
    if adapter.layered {
        id += &format!("/{}", slug(&adapter.driver));
    }
    let taken = earlier.iter().flatten();
    match taken.filter(|other| other.info.id.split('+').next() == Some(&id)).count() {
        0 => id,
        twins => format!("{id}+{twins}"),
    }
}

fn slug(name: &str) -> String {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    words.join("-").to_ascii_lowercase()
}
