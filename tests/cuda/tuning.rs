//! Tests `Device::tune`. The tests of the command cover the stored row's file and the report.

use std::sync::Mutex;
use std::time::Duration;

use test_support::Outcome;
use test_support::cuda_machine::cuda;
use wgtensor::tune::Options;
use wgtensor::{Device, ErrorKind, Tensor, testing};

pub fn the_tuned_device_and_later_ones_use_the_row_until_it_is_reset() -> Outcome {
    let machine = cuda()?.with("WGTENSOR_CACHE_DIR", "{scratch}").with("WGTENSOR_STORED_TUNING", "1");
    // The default kernel is broken, which forces another into the row. A device's results then show which row it has.
    let machine = machine.with("MOCK_MISCOMPILE", "#define THREADS 256u");
    machine.run(|| {
        let mut seed = 0;
        let mut is_right = |device: &Device| -> Outcome<bool> {
            seed += 1;
            let softmax = |device| Tensor::rand([16, 1024], seed, device)?.softmax(-1);
            Ok(testing::check_close(&softmax(device)?, &softmax(&Device::cpu())?, 1e-4, 0.0).is_ok())
        };
        let (open, device) = (|| Device::builder().open("cuda:0"), Device::open("cuda:0")?);
        let options = || Options::default().columns(["cuda-row-threads"]).budget(Duration::MAX).quick_for_tests(true);
        assert_eq!(device.tune_with(options().store(false))?.file, None);
        assert!(!is_right(&device)? && !is_right(&open()?)?);

        let steps = Mutex::new(Vec::new());
        let record = |done, total, step: &str| steps.lock().unwrap().push(format!("{done}/{total} {step}"));
        assert_eq!(device.tune_with(options().progress(record))?.failures().len(), 1);
        assert_eq!(*steps.lock().unwrap(), ["0/2 compiling", "1/2 cuda-row-threads"]);
        assert_eq!(device.stats().bytes_in_use, 0);
        assert!(is_right(&device)? && is_right(&open()?)?);

        let portable = Device::builder().portable(true).open("cuda:0")?;
        assert_eq!(portable.tune().unwrap_err().kind(), ErrorKind::Unsupported);

        assert!(device.reset_tuning()?);
        assert!(!is_right(&device)? && !is_right(&open()?)?);
        Ok(())
    })
}
