"""What the library runs on a device exists on Apple's MPS in torch 2.6.0, the oldest that we allow.

This reads torch's table of kernels; no Mac has been tried. Mend a failure with `functional/_portable.py`.
"""

import torch

from tests.test_simulated_device import WITH_DETOURS, on_device, outcome, pytestmark  # noqa: F401

#: Operators with an MPS kernel, in 2.6.0's `torchgen/packaged/ATen/native/native_functions.yaml`.
KERNELS = """
__ilshift__ __irshift__ __lshift__ __rshift__ _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _batch_norm_with_update
_cdist_forward _convert_weight_to_int4pack _copy_from _copy_from_and_resize _efficientzerotensor _fft_c2c _fft_c2r
_fft_r2c _fused_adam_ _fused_adamw_ _fused_sgd_ _histogramdd_bin_edges _histogramdd_from_bin_cts
_histogramdd_from_bin_tensors _index_put_impl_ _local_scalar_dense _log_softmax _log_softmax_backward_data _lstm_mps
_mps_convolution _mps_convolution_transpose _native_batch_norm_legit _prelu_kernel _prelu_kernel_backward _reshape_alias
_scaled_dot_product_attention_math_for_mps _softmax _softmax_backward_data _unique2 _upsample_nearest_exact1d
_upsample_nearest_exact1d_backward _upsample_nearest_exact2d _upsample_nearest_exact2d_backward _weight_int4pack_mm
_weight_int8pack_mm _weight_norm_interface _weight_norm_interface_backward abs acos acos_ acosh acosh_
adaptive_avg_pool2d adaptive_max_pool2d adaptive_max_pool2d_backward add add_ addbmm addbmm_ addcdiv addcdiv_ addcmul
addcmul_ addmm addmm_ addmv addmv_ addr all amax amin aminmax any arange argmax argmin as_strided asin asin_ asinh
asinh_ atan atan2 atan2_ atan_ atanh atanh_ avg_pool2d avg_pool2d_backward baddbmm baddbmm_ batch_norm_backward
bernoulli bernoulli_ binary_cross_entropy binary_cross_entropy_backward bincount bitwise_and bitwise_and_
bitwise_left_shift bitwise_left_shift_ bitwise_not bitwise_not_ bitwise_or bitwise_or_ bitwise_right_shift
bitwise_right_shift_ bitwise_xor bitwise_xor_ bmm bucketize cat ceil ceil_ clamp clamp_ clamp_max clamp_max_ clamp_min
clamp_min_ complex conj_physical constant_pad_nd copysign copysign_ cos cos_ cosh cosh_ count_nonzero cumprod cumprod_
cumsum cumsum_ digamma digamma_ div div_ dot elu elu_ elu_backward embedding_dense_backward empty empty_strided eq eq_
equal erf erf_ erfinv erfinv_ exp exp2 exp2_ exp_ expm1 expm1_ exponential_ eye fill_ flip floor floor_ floor_divide
floor_divide_ fmax fmin fmod fmod_ frac frac_ gather ge ge_ gelu gelu_ gelu_backward glu glu_backward grid_sampler_2d gt
gt_ hardsigmoid hardsigmoid_ hardsigmoid_backward hardswish hardswish_ hardswish_backward hardtanh hardtanh_
hardtanh_backward histc histogram huber_loss huber_loss_backward hypot hypot_ i0 i0_ im2col index index_add index_add_
index_fill_ index_select is_set_to isin isnan isneginf isposinf le le_ leaky_relu leaky_relu_ leaky_relu_backward lerp
lerp_ lgamma lgamma_ linalg_cross linalg_inv_ex linalg_lu_factor linalg_solve_triangular linalg_vector_norm linear
linear_backward linspace log log10 log10_ log1p log1p_ log2 log2_ log_ log_sigmoid_backward log_sigmoid_forward
logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit logit_backward lstm_mps_backward lt lt_
masked_fill_ masked_scatter_ masked_select max max_pool2d max_pool2d_backward max_pool2d_with_indices
max_pool2d_with_indices_backward maximum mean median min minimum mish mish_ mish_backward mm mps_convolution_backward
mps_convolution_transpose_backward mse_loss mse_loss_backward mul mul_ multinomial nan_to_num nansum native_batch_norm
native_batch_norm_backward native_layer_norm native_layer_norm_backward ne ne_ neg neg_ nextafter nextafter_
nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward nonzero norm normal normal_ permute
pixel_shuffle pixel_unshuffle polar polygamma pow pow_ prod random_ randperm range reciprocal reciprocal_
reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward reflection_pad3d
reflection_pad3d_backward relu relu_ remainder remainder_ renorm renorm_ repeat repeat_interleave replication_pad1d
replication_pad1d_backward replication_pad2d replication_pad2d_backward replication_pad3d replication_pad3d_backward
resize_ roll round round_ rsqrt rsqrt_ scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_
searchsorted set_ sgn sgn_ sigmoid sigmoid_ sigmoid_backward sign sign_ signbit silu silu_ silu_backward sin sin_ sinh
sinh_ smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward softshrink softshrink_backward sort special_i1
sqrt sqrt_ std std_mean sub sub_ sum tan tan_ tanh tanh_ tanh_backward threshold threshold_ threshold_backward topk
trace triangular_solve tril tril_ tril_indices triu triu_ triu_indices trunc trunc_ unfold unfold_backward uniform_
unique_consecutive unique_dim_consecutive upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d
upsample_bilinear2d_backward upsample_linear1d upsample_linear1d_backward upsample_nearest1d upsample_nearest1d_backward
upsample_nearest2d upsample_nearest2d_backward var var_mean view view_as_complex view_as_real where xlogy xlogy_ zero_
"""
#: Their overloads that have none.
EXCEPTIONS = """
isin.Tensor_Scalar_out isin.Tensor_Scalar isin.Scalar_Tensor_out isin.Scalar_Tensor max.unary_out min.unary_out
round.decimals round.decimals_out round_.decimals std.correction_out var.correction_out
"""
#: On MPS these calls lead to other kernels than on the simulated device.
OWN = "copy_ convolution convolution_backward native_dropout native_dropout_backward"


def missing(used):
    known = {*KERNELS.split(), *OWN.split()}
    return {name: line for name, line in used.items() if name.split(".")[0] not in known or name in EXCEPTIONS.split()}


def test_every_operator_has_a_kernel(on_device):  # noqa: F811
    found = outcome(on_device, "for_mps")
    assert len(found["operators"]) > 100
    # The backward pass of a detour runs outside it, so only a real detour shows where that goes.
    assert missing(found["operators"]).keys() <= {"linalg_lu_solve"}, missing(found["operators"])
    assert missing(found["operators with detours"]) == {}


def test_nothing_is_float64(on_device):  # noqa: F811
    assert outcome(on_device, "for_mps")["float64"] == []


def test_the_detours_through_the_cpu_change_no_result(on_device):  # noqa: F811
    expected = {name: outcome(on_device, name)["cpu"][0] for name in WITH_DETOURS}
    torch.testing.assert_close(outcome(on_device, "for_mps")["results"], expected, atol=1e-5, rtol=0)
