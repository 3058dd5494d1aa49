// Every activation of a neuron, one row each. Saved networks hold a row's number, so new rows go
// at the end.
//
//   FINEGRAD_ACTIVATION(Enum, "name", Reads, value, gradient)
//
// `z` is the neuron's total, `r` the result and `g` the result's gradient. Reads is Total if the
// gradient uses `z`, which a forward pass must then keep, and otherwise Result. A value is a
// formula of packs and of tensors alike, whose kinks the gradient follows. `within` is the mask of
// what `clip` leaves alone. The `neat_` rows are neat-python's, with its scales and limits.

// clang-format off
FINEGRAD_ACTIVATION(Identity, "identity", Result, z, g)
FINEGRAD_ACTIVATION(Tanh, "tanh", Result, quick_tanh(z), g * (1 - r * r))
FINEGRAD_ACTIVATION(Sigmoid, "sigmoid", Result, sigmoid(z), g * (1 - r) * r)
FINEGRAD_ACTIVATION(Relu, "relu", Result, where(z <= 0, 0, z), where(r <= 0, 0, g))
FINEGRAD_ACTIVATION(LeakyRelu, "leaky_relu", Result, where(z > 0, z, 0.01 * z),
                    where(r > 0, g, 0.01 * g))
FINEGRAD_ACTIVATION(Elu, "elu", Total, where(z > 0, z, expm1(where(z > 0, 0, z))),
                    where(z > 0, g, g * exp(z)))
FINEGRAD_ACTIVATION(Selu, "selu", Total,
                    where(z > 0, 1.0507009873554805 * z,
                          1.7580993408473766 * expm1(where(z > 0, 0, z))),
                    g * where(z > 0, 1.0507009873554805, 1.7580993408473766 * exp(z)))
FINEGRAD_ACTIVATION(Gelu, "gelu", Total, z * 0.5 * (1 + erf(z * 0.7071067811865476)),
                    g * (0.5 * (1 + erf(z * 0.7071067811865476)) +
                         z * (0.3989422804014327 * exp(-0.5 * (z * z)))))
FINEGRAD_ACTIVATION(Silu, "silu", Total, z * sigmoid(z),
                    g * sigmoid(z) * (1 + z * (1 - sigmoid(z))))
FINEGRAD_ACTIVATION(Softplus, "softplus", Total, where(z > 20, z, log1p(exp(where(z > 20, 0, z)))),
                    where(z > 20, g, g * sigmoid(z)))
FINEGRAD_ACTIVATION(Sin, "sin", Total, sin(z), g * cos(z))
FINEGRAD_ACTIVATION(Exp, "exp", Result, exp(z), g * r)
FINEGRAD_ACTIVATION(Abs, "abs", Total, abs(z), g * sign(z))
FINEGRAD_ACTIVATION(Square, "square", Total, z * z, g * (2 * z))
FINEGRAD_ACTIVATION(Cube, "cube", Total, z * z * z, g * (3 * z * z))
FINEGRAD_ACTIVATION(Clamped, "clamped", Total, clip(z, 1), where(within(z, 1), g, 0))
FINEGRAD_ACTIVATION(Hat, "hat", Total, where(abs(z) >= 1, 0, 1 - abs(z)),
                    where(abs(z) >= 1, 0, -g * sign(z)))
FINEGRAD_ACTIVATION(Inv, "inv", Result, where(z == 0, 0, 1 / where(z == 0, 1, z)), -g * (r * r))
FINEGRAD_ACTIVATION(NeatSigmoid, "neat_sigmoid", Result, sigmoid(clip(5 * z, 60)),
                    5 * g * (1 - r) * r)
FINEGRAD_ACTIVATION(NeatTanh, "neat_tanh", Result, quick_tanh(2.5 * z),
                    2.5 * g * (1 - r * r))
FINEGRAD_ACTIVATION(NeatSin, "neat_sin", Total, sin(clip(5 * z, 60)),
                    where(within(5 * z, 60), 5 * g * cos(clip(5 * z, 60)), 0))
FINEGRAD_ACTIVATION(NeatGauss, "neat_gauss", Total, exp(-5 * clip(z, 3.4) * clip(z, 3.4)),
                    where(within(z, 3.4), -10 * g * z * r, 0))
FINEGRAD_ACTIVATION(NeatLelu, "neat_lelu", Result, where(z > 0, z, 0.005 * z),
                    where(r > 0, g, 0.005 * g))
FINEGRAD_ACTIVATION(NeatSoftplus, "neat_softplus", Total, 0.2 * log1p(exp(clip(5 * z, 60))),
                    where(within(5 * z, 60), g * sigmoid(5 * z), 0))
FINEGRAD_ACTIVATION(NeatExp, "neat_exp", Total, exp(clip(z, 60)), where(within(z, 60), g * r, 0))
FINEGRAD_ACTIVATION(NeatLog, "neat_log", Total, log(where(z < 1e-7, 1e-7, z)),
                    where(z < 1e-7, 0, g / z))
// clang-format on

#undef FINEGRAD_ACTIVATION
