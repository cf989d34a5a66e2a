import pytest

from optimizer.errors import UsageError
from optimizer.pipeline import build_pipeline, load_target
from optimizer.targets import BUILT_IN


@pytest.fixture
def profile(tmp_path):
    def write(content, name="mine.toml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_targets_start_with_the_default_pipeline_and_name_real_passes(name):
    target = load_target(name.upper())
    assert (target.name, target.pipeline) == (name, load_target("cpu").pipeline)
    assert len(build_pipeline(target, None).steps) == len(target.pipeline + target.passes) + (name != "cpu")


@pytest.mark.parametrize(
    ("settings", "limit", "cmx"),
    [
        ("", 589_824, 1_179_648),
        ("memory.slices = 19", 1_245_184, 2_490_368),
        ('memory = {slices = 19, cmx_bytes = "1MiB"}\noptions.split_conv_pool.LIMIT = 5', 5, 2**20),
    ],
)
def test_slices_set_the_split_limit_and_the_fast_memory(profile, settings, limit, cmx):
    target = load_target(profile(f'extends = "vpu"\n{settings}'))
    assert target.options["split-conv-pool"] == {"limit": limit, "keep_fused": True}
    assert target.memory.cmx_bytes == cmx


def test_a_profile_extends_a_file_beside_it(profile):
    profile('extends = "gna"\npasses = ["fc-to-conv", "insert-copy"]\nlimits.Conv.max_kernel = 3', "chips/base.toml")
    text = """extends = "base.toml"
        name = "chip"
        passes = ["deconv-to-conv", "..."]
        skip = ["fc-to-conv", "fold-constants"]
        limits = {allowed_ops = ["...", "Softmax"], max_batch = false, Conv.max_stride = 2}"""
    target, gna = load_target(profile(text, "chips/mine.toml")), load_target("gna")
    assert (target.name, target.passes, target.memory) == ("chip", ("deconv-to-conv", "insert-copy"), gna.memory)
    assert set(gna.pipeline) - set(target.pipeline) == {"fold-constants"}
    assert (target.limits.allowed_ops, target.limits.max_batch) == ((*gna.limits.allowed_ops, "Softmax"), None)
    assert target.limits.windows["Conv"] == gna.limits.windows["Conv"]._replace(max_kernel=3, max_stride=2)


def test_an_empty_profile_is_the_default_target(profile):
    assert load_target(profile("")) == load_target("cpu")._replace(name="mine")


def test_a_file_as_windows_saves_it(profile):
    text = '\ufeffExtends = "VPU" # Größe\r\n[Memory]\r\nrow-alignment = "32 B"\r\n'
    assert load_target(profile(text)).memory == load_target("vpu").memory._replace(row_alignment=32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('extend = "vpu"', "key 'extend': unknown key 'extend'; did you mean 'extends'?"),
        ('extends = "vpuu"', "key 'extends': unknown target 'vpuu'; did you mean 'vpu'?"),
        ('extends = "gone.toml"', "gone.toml' does not exist"),
        ('extends = "mine.toml"', "key 'extends': the profiles extend each other in a circle"),
        ("extends = 3", "key 'extends': expected a name in quotes, not 3"),
        ("format = 2", "key 'format': this version of opt reads format 1, not 2"),
        ('passes = "fc-to-conv"', "key 'passes': expected a list"),
        ('passes = ["fc-to-con"]', "key 'passes': unknown pass 'fc-to-con'; did you mean 'fc-to-conv'?"),
        ('pipeline = ["split-conv-pool:limt=3"]', "key 'pipeline': unknown option of split-conv-pool 'limt'"),
        ('skip = ["fc-to-con"]', "key 'skip': unknown pass"),
        ("options.split-conv-pol.limit = 1", "key 'options.split-conv-pol': unknown pass"),
        ("options.split-conv-pool.tile = 1", "did you mean 'tiles'?"),
        ('options.split-conv-pool.limit = "big"', "option 'limit' of split-conv-pool: 'big' is not a size"),
        ("options.split-conv-pool = 1", "expected a table, not 1"),
        ("memory = 1", "key 'memory': expected a table"),
        ("slices = 19", "'slices' belongs under [memory]"),
        ('[memory]\nextends = "vpu"', "'extends' belongs at the top of the file"),
        ("memory.slices = true", "key 'memory.slices': expected a whole number of at least 1, not true"),
        ("memory.alignment = 48", "key 'memory.alignment': expected a power of two"),
        ("memory.cmx_bytes = -1", "key 'memory.cmx_bytes': expected a number of bytes"),
        ("memory = {cmx_bytes = 1, cmx-bytes = 2}", "set twice"),
        ('memory.policy = "gnu"', "did you mean 'gna'?"),
        ('limits.allowed_ops = ["Rellu"]', "key 'limits.allowed_ops': unknown op 'Rellu'; did you mean 'Relu'?"),
        ("limits.Conv.max_kernels = 3", "key 'limits.Conv.max_kernels': unknown key"),
        ('limits.Conv.equal_strides = "no"', "expected true or false"),
        ("extends = vpu", "not valid TOML: Invalid value (at line 1"),
        ("format = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_key(profile, content, message):
    path = profile(content)
    with pytest.raises(UsageError) as caught:
        load_target(path)
    assert str(caught.value).startswith(f"profile '{path}': ")
    assert message in str(caught.value)


def test_a_mistake_in_an_extended_file_names_that_file(profile):
    profile("formt = 1", "base.toml")
    with pytest.raises(UsageError, match=r"base\.toml': key 'formt'"):
        load_target(profile('extends = "base.toml"'))


@pytest.mark.parametrize(
    ("name", "message"),
    [("cldn", "did you mean 'cldnn'"), ("x.toml", "does not exist"), ("mine", "mine.toml"), (".", "cannot be read")],
)
def test_a_target_that_is_not_there(profile, monkeypatch, name, message):
    monkeypatch.chdir(profile("").parent)
    with pytest.raises(UsageError, match=message):
        load_target(name)
