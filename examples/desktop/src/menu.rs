//! The device menu, and the file in which it remembers its choice.

use std::path::PathBuf;
use std::{fs, io};

use wgtensor::{Device, DeviceInfo};

/// The name that is saved for the window's own device. Any other device is saved by its id, which stays the same when
/// devices are added or removed.
const WINDOW: &str = "window";

pub struct Menu {
    /// The device that the window draws with.
    pub shared: Device,
    others: Vec<DeviceInfo>,
    chosen: String,
}

impl Menu {
    pub fn new(shared: Device) -> Self {
        Self { shared, others: wgtensor::devices(), chosen: WINDOW.into() }
    }

    pub fn saved_choice() -> Option<String> {
        Some(fs::read_to_string(settings_file().ok()?).ok()?.trim().into())
    }

    pub fn open(&self, choice: &str) -> wgtensor::Result<Device> {
        if choice == WINDOW { Ok(self.shared.clone()) } else { Device::open(choice) }
    }

    /// Shows `choice` as the one in use, and saves it for the next start.
    pub fn remember(&mut self, choice: String) -> io::Result<()> {
        self.chosen = choice;
        let file = settings_file()?;
        file.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(file, &self.chosen)
    }

    /// Goes back to the window's device for this run. The saved choice may work again next time.
    pub fn reset(&mut self) {
        self.chosen = WINDOW.into();
    }

    /// Draws the menu, and returns the choice that was clicked, if any.
    pub fn show(&self, ui: &mut egui::Ui) -> Option<String> {
        let window = (WINDOW, format!("The window's device: {}", self.shared.info().name));
        let others = self.others.iter().map(|info| (info.id.as_str(), info.to_string()));
        let entries = Vec::from_iter([window].into_iter().chain(others));
        let current = entries.iter().find(|(id, _)| *id == self.chosen).map_or(&self.chosen, |(_, label)| label);
        let list = |ui: &mut egui::Ui| {
            let clicked = entries.iter().filter(|(id, label)| ui.selectable_label(*id == self.chosen, label).clicked());
            Vec::from_iter(clicked).pop().map(|(id, _)| id.to_string())
        };
        egui::ComboBox::from_id_salt("device").selected_text(current).show_ui(ui, list).inner?
    }
}

fn settings_file() -> io::Result<PathBuf> {
    Ok(dirs::config_dir().ok_or(io::ErrorKind::NotFound)?.join("wgtensor-desktop").join("device"))
}
