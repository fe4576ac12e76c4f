//! From the drivers' adapters to numbered GPUs: one index for each physical card.

use super::cuda::CudaState;
use super::environment::{CUDA_VISIBLE_DEVICES, Environment, VISIBLE_DEVICES};
use super::selector::GPU_APIS;
use super::{Api, DeviceInfo, DeviceKind};
use crate::backend::adapter::Adapter;

/// One adapter that the environment lets us see.
pub(super) struct Entry {
    pub info: DeviceInfo,
    pub adapter: Adapter,
}

pub(super) struct Survey {
    /// Best first: by index, then by API; those with no index last.
    pub entries: Vec<Entry>,
    /// The APIs that wgpu was asked for adapters of.
    pub apis: Vec<Api>,
    pub cuda: CudaState,
    /// How many GPUs `CUDA_VISIBLE_DEVICES` hides, of those that another API shows.
    pub hidden_by_cuda: usize,
    /// How many GPUs `WGTENSOR_VISIBLE_DEVICES` hides.
    pub hidden: usize,
    /// The APIs that reach a GPU, be it hidden or not.
    pub reaching: Vec<Api>,
}

/// The adapters that reach one card, best first, each with its id.
pub(super) type Card = Vec<(Adapter, String)>;

impl Survey {
    /// This loads the drivers.
    pub fn of_this_machine(environment: &Environment) -> Self {
        #[cfg(feature = "wgpu")]
        let (apis, adapters) = (crate::backend::wgpu::apis().collect(), crate::backend::wgpu::adapters());
        #[cfg(not(feature = "wgpu"))]
        let (apis, adapters) = (Vec::new(), Vec::new());
        let (cuda, mut all) = CudaState::of_this_machine(environment);
        all.extend::<Vec<_>>(adapters);
        let survey = Self::new(apis, cuda, all, environment);
        for Entry { info, .. } in &survey.entries {
            log::debug!("found {info}, with the id {} and the driver {}", info.id, info.driver);
        }
        survey
    }

    /// CUDA's GPUs, with the indices that they have in the whole survey, where their cards come first.
    ///
    /// This loads no other driver, which might crash or take long, unless `WGTENSOR_VISIBLE_DEVICES` names another card.
    pub fn of_cuda(environment: &Environment) -> Self {
        let (cuda, adapters) = CudaState::of_this_machine(environment);
        if !adapters.is_empty() && environment.visible.iter().flatten().any(|&index| index >= adapters.len()) {
            return Self::of_this_machine(environment);
        }
        Self::new(Vec::new(), cuda, adapters, environment)
    }

    pub fn new(apis: Vec<Api>, cuda: CudaState, adapters: Vec<Adapter>, environment: &Environment) -> Self {
        let (mut gpus, software): (Vec<Card>, Vec<Card>) = cards(adapters)
            .into_iter()
            .partition(|card| environment.allow_software || kind(card) != DeviceKind::Software);
        let reaching = gpus.iter().flatten().map(|(adapter, _)| adapter.api).collect();
        let hidden_by_cuda = cuda.hide(&mut gpus, environment);
        let present = gpus.len();
        if let Some(visible) = &environment.visible {
            gpus = visible.iter().filter_map(|&index| gpus.get(index).cloned()).collect();
        }
        let hidden = present.saturating_sub(gpus.len());
        let numbered = gpus.into_iter().zip((0..).map(Some));
        let unnumbered = software.into_iter().map(|card| (card, None));
        let mut entries: Vec<Entry> = numbered
            .chain(unnumbered)
            .flat_map(|(card, index)| card.into_iter().map(move |(adapter, id)| Entry::new(adapter, id, index)))
            .collect();
        for api in GPU_APIS {
            // Layered drivers come late, so that installing one leaves `vulkan:1` the second card.
            let mut own: Vec<_> = entries.iter_mut().filter(|entry| entry.info.api == api).collect();
            // `cuda:1` is the card that other CUDA programs call so, unless the user has renumbered them.
            let by_ordinal = api == Api::Cuda && environment.visible.is_none();
            own.sort_by_key(|entry| {
                (
                    entry.info.kind == DeviceKind::Software,
                    entry.adapter.layered,
                    by_ordinal.then_some(entry.adapter.slot),
                )
            });
            for (number, entry) in own.into_iter().enumerate() {
                entry.info.selector = format!("{}:{number}", api.keyword());
            }
        }
        Self { entries, apis, cuda, hidden_by_cuda, hidden, reaching }
    }

    /// Each variable that hides GPUs, with how many.
    pub fn hiders(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let counts = [(CUDA_VISIBLE_DEVICES, self.hidden_by_cuda), (VISIBLE_DEVICES, self.hidden)];
        counts.into_iter().filter(|&(_, count)| count > 0)
    }

    pub fn gpus(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.info.index.is_some())
    }
}

impl Entry {
    /// For an adapter that no survey found. Only its id can open it.
    #[cfg(feature = "wgpu-31")]
    pub fn unlisted(adapter: Adapter) -> Self {
        let id = unique_id(&adapter, &[]);
        let mut entry = Self::new(adapter, id.clone(), None);
        entry.info.selector = id;
        entry
    }
    fn new(adapter: Adapter, id: String, index: Option<usize>) -> Self {
        let driver = format!("{} {}", adapter.driver, adapter.driver_version);
        let info = DeviceInfo {
            index,
            selector: String::new(),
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

/// The physical cards: those that CUDA reaches first, then discrete before integrated, and then by PCI address.
fn cards(mut adapters: Vec<Adapter>) -> Vec<Card> {
    forget_shared_addresses(&mut adapters);
    adapters.sort_by_key(|adapter| {
        let api = GPU_APIS.iter().position(|&api| api == adapter.api);
        (adapter.layered, api, adapter.address.is_none(), adapter.address.clone())
    });
    let mut cards: Vec<Card> = Vec::new();
    for adapter in adapters {
        let id = unique_id(&adapter, &cards);
        match cards.iter_mut().find(|card| reaches(&adapter, card)) {
            Some(card) => card.push((adapter, id)),
            None => cards.push(vec![(adapter, id)]),
        }
    }
    cards.sort_by_key(|card| {
        let adapters = || card.iter().map(|(adapter, _)| adapter);
        let cuda = adapters().find(|adapter| adapter.api == Api::Cuda);
        // The order of CUDA's cards must not depend on what the other drivers say.
        let address = cuda.map_or_else(|| adapters().find_map(|it| it.address.clone()), |it| it.address.clone());
        (cuda.is_none(), kind(card) as u8, address.is_none(), address)
    });
    cards
}

fn kind(card: &Card) -> DeviceKind {
    card.first().map_or(DeviceKind::Software, |(best, _)| best.kind)
}

fn same_driver(a: &Adapter, b: &Adapter) -> bool {
    a.api == b.api && a.driver == b.driver
}

/// Dozen puts a card's name in brackets after its own.
fn same_name(a: &Adapter, b: &Adapter) -> bool {
    let wraps = |outer: &Adapter, inner: &Adapter| outer.layered && outer.name.ends_with(&format!("({})", inner.name));
    a.name == b.name || wraps(a, b) || wraps(b, a)
}

/// DX12 gives identical cards one address, which then says nothing about either.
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

/// Whether `adapter` is one more way to `card`. What one driver lists twice is two cards.
fn reaches(adapter: &Adapter, card: &Card) -> bool {
    let agrees = |other: &Adapter| match (&adapter.address, &other.address) {
        (Some(ours), Some(theirs)) => ours == theirs,
        _ if adapter.model.0 == 0 || other.model.0 == 0 => same_name(adapter, other),
        _ => adapter.model == other.model,
    };
    let software = adapter.kind == DeviceKind::Software || kind(card) == DeviceKind::Software;
    !software && card.iter().all(|(other, _)| !same_driver(adapter, other) && agrees(other))
}

/// It holds nothing that a driver's update or another card changes. Only cards that nothing tells
/// apart are numbered.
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
    match taken.filter(|(_, other)| other.split('+').next() == Some(&id)).count() {
        0 => id,
        twins => format!("{id}+{twins}"),
    }
}

fn slug(name: &str) -> String {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    words.join("-").to_ascii_lowercase()
}
