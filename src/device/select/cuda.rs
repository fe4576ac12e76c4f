//! The state of CUDA's driver, and the hiding of cards from every API by `CUDA_VISIBLE_DEVICES`.
//!
//! A job scheduler assigns NVIDIA cards through that variable, so using a hidden card through Vulkan would take it from
//! another job.

use super::Api;
use super::causes::Cause;
use super::enumeration::{Card, adapters_of};
use super::environment::Environment;
use crate::backend::adapter::{Adapter, NVIDIA};

#[derive(Clone, Debug)]
#[allow(dead_code)] // A build with CUDA never makes `NotBuilt`, and one without it makes nothing else.
pub(super) enum CudaState {
    NotBuilt,
    /// The driver cannot list GPUs, for this reason.
    Failed(Cause),
    /// The driver works and lists no GPU, for this reason.
    Empty(Cause),
    Working,
}

impl CudaState {
    /// Loads CUDA's driver, and lists its adapters.
    #[cfg(feature = "cuda")]
    pub fn of_this_machine(environment: &Environment) -> (Self, Vec<Adapter>) {
        use super::environment::CUDA_VISIBLE_DEVICES;
        use crate::backend::cuda;
        let adapters = match cuda::adapters() {
            Ok(adapters) => adapters,
            Err(fault) => return (Self::Failed(Cause::from(&fault)), Vec::new()),
        };
        let state = match &environment.cuda_visible {
            _ if !adapters.is_empty() => Self::Working,
            None => Self::Empty(Cause::from(&cuda::why_no_adapter())),
            Some(list) => Self::Empty(Cause::new(
                format!("{CUDA_VISIBLE_DEVICES} is {list:?}, which names no GPU that is here"),
                "unset it, or set it to an index such as 0",
            )),
        };
        (state, adapters)
    }

    #[cfg(not(feature = "cuda"))]
    pub fn of_this_machine(_: &Environment) -> (Self, Vec<Adapter>) {
        (Self::NotBuilt, Vec::new())
    }

    /// Why CUDA has no adapter, though it was built in.
    pub fn fault(&self) -> Option<&Cause> {
        match self {
            Self::Failed(fault) | Self::Empty(fault) => Some(fault),
            Self::NotBuilt | Self::Working => None,
        }
    }

    /// Removes the cards that `CUDA_VISIBLE_DEVICES` hides from `cards`, which are in PCI order, and returns their
    /// number. CUDA's own list decides if its driver answers, and [`surely_shown`] otherwise.
    pub fn hide(&self, cards: &mut Vec<Card>, environment: &Environment) -> usize {
        let Some(list) = &environment.cuda_visible else {
            return 0;
        };
        let nvidia: Vec<usize> = (0..cards.len()).filter(|&at| adapters_of(&cards[at]).any(is_nvidia)).collect();
        let guessed = matches!(self, Self::NotBuilt | Self::Failed(_)).then(|| {
            let mut models = nvidia.iter().flat_map(|&at| adapters_of(&cards[at])).map(|adapter| adapter.model);
            let first = models.next();
            let in_pci_order = environment.cuda_in_pci_order || models.all(|model| Some(model) == first);
            surely_shown(list, nvidia.len(), in_pci_order)
        });
        let is_shown = |ordinal, card: &Card| match &guessed {
            Some(shown) => shown.contains(&ordinal),
            None => adapters_of(card).any(|adapter| adapter.api == Api::Cuda),
        };
        let mut hidden = Vec::new();
        for (ordinal, &at) in nvidia.iter().enumerate().rev() {
            if !is_shown(ordinal, &cards[at]) {
                hidden.push(cards.remove(at));
            }
        }
        // An adapter with no address was matched to its card by model alone, so it may really be an identical hidden
        // card.
        let may_be_hidden = |adapter: &Adapter| {
            adapter.api != Api::Cuda
                && adapter.address.is_none()
                && hidden
                    .iter()
                    .flat_map(adapters_of)
                    .any(|twin| twin.api == adapter.api && twin.model == adapter.model)
        };
        cards.iter_mut().for_each(|card| card.retain(|entry| !may_be_hidden(&entry.adapter)));
        let before = cards.len();
        cards.retain(|card| !card.is_empty());
        hidden.len() + before - cards.len()
    }
}

fn is_nvidia(adapter: &Adapter) -> bool {
    adapter.api == Api::Cuda || adapter.model.0 == NVIDIA
}

/// The positions in PCI order of the cards that `list` certainly shows, worked out without CUDA's driver.
fn surely_shown(list: &str, cards: usize, in_pci_order: bool) -> Vec<usize> {
    let (mut indices, mut uuids) = (Vec::new(), Vec::new());
    for item in list.split(',').map(str::trim) {
        match item.parse::<usize>() {
            Ok(index) if index < cards && !indices.contains(&index) => indices.push(index),
            Err(_) if item.starts_with("GPU-") && !uuids.contains(&item) => uuids.push(item),
            // CUDA ignores the first invalid item and everything after it.
            _ => break,
        }
    }
    match indices.len().max(uuids.len()) >= cards {
        true => (0..cards).collect(),
        false if in_pci_order => indices,
        false => Vec::new(),
    }
}
