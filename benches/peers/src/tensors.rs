//! How a job's tensors reach the device, how its work is timed, and how its result is read.

use std::rc::Rc;
use std::time::Instant;

use protocol::{Request, Result, Way};
use serde_json::Value;
use wgtensor::ndarray::s;
use wgtensor::{DType, Device, Tensor, io};

/// Loads the named input. The file of a large input holds only its first values, which are repeated on the device.
pub fn input(request: &Request, name: &str, device: &Device) -> Result<Tensor> {
    let stored = io::load_npy(request.input(name)?, device)?;
    let rank = request.field(&format!("shapes/{name}"), Value::as_array)?.len();
    let shape = (0..rank).map(|axis| request.number(&format!("shapes/{name}/{axis}"))).collect::<Result<Vec<_>>>()?;
    if stored.shape() == shape {
        return Ok(stored);
    }
    let len: usize = shape.iter().product();
    Ok(stored.repeat([len.div_ceil(stored.len())])?.narrow(0, 0, len)?.reshape(shape)?.eval()?)
}

/// Makes a function that reads a result as F32 values. If the job has a `subset`, only every `step`th value of a long
/// result is read, ending with its last.
pub fn reader(request: &Request) -> impl Fn(Tensor) -> Result<Vec<f32>> + use<> {
    let subset = request.number("subset/above").ok().zip(request.number("subset/step").ok());
    move |mut result| {
        let len = result.len();
        if let Some((_, step)) = subset.filter(|&(above, _)| len > above) {
            result = result.reshape([len])?.slice(s![(len - 1) % step..; step])?;
        }
        Ok(result.cast(DType::F32)?.to_vec()?)
    }
}

/// Makes a way that is timed until its result is evaluated and the device is idle. A `queued` job waits for the device
/// only once in each sample.
pub fn way(request: &Request, name: &str, work: impl Fn() -> Result<Tensor> + 'static) -> Way {
    let work = Rc::new(move || -> Result<Tensor> { Ok(work()?.eval()?) });
    let finish = {
        let work = work.clone();
        move || -> Result<Tensor> {
            let result = work()?;
            result.device().synchronize()?;
            Ok(result)
        }
    };
    let mut way = Way::new(name, finish.clone(), reader(request));
    if request.0["queued"] == true {
        way.sample = Box::new(move |count| {
            let start = Instant::now();
            for _ in 1..count {
                drop(work()?);
            }
            drop(finish()?);
            Ok(start.elapsed())
        });
    }
    way
}
