import pytest
from networks import to_input
from torch.utils.data import DataLoader, TensorDataset

from camotta import Adapter, Config, evaluate


@pytest.mark.usefixtures("unguided")
def test_a_data_set_on_the_cpu_serves_a_model_on_the_gpu(model, scenes):
    data = TensorDataset(to_input(scenes[0][:2]), scenes[1][:2])
    options = {"methods": {}, "metrics": ["mae"], "config": Config(precision="float32")}
    expected = evaluate(model, data, "clean", **options).rows[0].after
    found = evaluate(model.to("cuda"), data, "clean", **options).rows[0].after
    assert found == pytest.approx(expected, abs=1e-4)
    adapter = Adapter(model, config=options["config"]).fit(DataLoader(data, 2), steps=1)
    assert adapter.fitted.offsets["host.stages.0.1.weight"].any()
