"""Equivalent ways to write each pattern, as the docs list them. Each function writes one site."""


def attention(w):
    w.sizes(B=2, G=3, Q=7, K=9, D=8, E=5)
    w.numbers["E"] = w.numbers[w.one("E", "D")]
    grouped = w.sometimes(4)
    w.numbers["H"] = w.numbers["G"] * (1 + grouped)
    for name, heads, length, width in ("qHQD", "kGKD", "vGKE"):
        stored = w.one("heads first", "heads last", "flat")
        if stored == "heads first":
            w.tensor(name, f"B {heads} {length} {width}")
        elif stored == "heads last":
            w.tensor(name, f"B {length} {heads} {width}")
            w.line(f"{name} = {name}.transpose(1, 2)", f"{name} = {name}.permute(0, 2, 1, 3).contiguous()")
        else:
            w.tensor(name, f"B {length} {heads}*{width}")
            split = w.one(f"reshape(B, {length}, {heads}, {width})", f"unflatten(-1, ({heads}, {width}))")
            w.line(f"{name} = {name}.{split}.transpose(1, 2)")
    for name in "kv" * grouped:
        w.line(
            f"{name} = {name}.repeat_interleave(2, dim=1)",
            f"{name} = {name}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)",
        )
    w.line("", "q = q * 0.4", "k = k / 2.5")
    w.line(
        "s = q @ k.mT",
        "s = torch.matmul(q, k.transpose(-1, -2))",
        "s = q @ k.permute(0, 1, 3, 2)",
        "s = torch.einsum('bhid,bhjd->bhij', q, k)",
        "s = (k @ q.transpose(2, 3)).transpose(2, 3)",
        "s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).unflatten(0, (B, H))",
        "zero = q.new_zeros(1, 1, 1); s = torch.baddbmm(zero, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=0.5)"
        "; s = s.view(B, H, Q, K)",
    )
    w.line("s = s * 0.3", "s = s / 3.0", "s = torch.div(s, math.sqrt(8))", "s = s.mul_(-0.25)", "")
    for step in w.shuffled([_bias, _mask, _band, _soft_cap])[: w.one(0, 1, 1, 2)]:
        step(w)
    w.line(
        "p = s.softmax(-1)",
        "p = F.softmax(s, dim=3)",
        "p = torch.softmax(s, -1, dtype=torch.float32).to(v.dtype)",
        "p = s.float().softmax(-1).type_as(v)",
        "p = (s - s.amax(-1, keepdim=True).detach()).softmax(-1)",
        "p = s.log_softmax(-1).exp()",
        "e = (s - s.amax(-1, keepdim=True)).exp(); p = e / e.sum(-1, keepdim=True)",
        "sinks = q.new_ones(B, H, Q, 1); p = torch.cat([s, sinks], -1).softmax(-1)[..., :-1]",
    )
    w.line("", "p = F.dropout(p, 1.0, training=False)")
    w.line(
        "y = p @ v",
        "y = torch.einsum('bhij,bhjd->bhid', p, v)",
        "y = torch.einsum('bhij,bhjd->bihd', p, v)",
        "y = (v.mT @ p.mT).mT",
        "y = torch.bmm(p.flatten(0, 1), v.flatten(0, 1)).unflatten(0, (B, H))",
    )
    w.line("return y", "return y.transpose(1, 2).flatten(2)", "return y.transpose(1, 2).contiguous().view(B, -1)")


def _bias(w):
    w.tensor("bias", w.one("B H Q K", "H Q K", "Q K", "B 1 1 K"))
    w.line(
        f"s = {w.plus('s', 'bias')}", "s = s - bias", "s = torch.add(s, bias, alpha=0.5)", "s = s.clone(); s += bias"
    )


def _mask(w):
    w.tensor("keep", w.one("B 1 1 K", "B 1 Q K", "Q K"), "keep")
    low = w.one("-math.inf", "torch.finfo(s.dtype).min", "-1e4")
    w.line(
        f"s = s.masked_fill(~keep, {low})",
        f"s = torch.where(keep, s, {low})",
        "s = s + (keep.to(s.dtype) - 1) * 1e4",
        "s = s + keep",
    )
    if w.sometimes(4):  # it lifts some of what a finite mask has lowered
        w.line(f"s = s + {w.tensor('lifted', 'B 1 Q K', 'keep')}.to(s.dtype) * 1e4")


def _band(w):
    ones = "torch.ones(Q, K, dtype=torch.bool, device=s.device)"
    ranges = "i = torch.arange(Q, device=s.device)[:, None]; j = torch.arange(K, device=s.device)"
    w.line(
        f"s = s.masked_fill({ones}.triu(1), -math.inf)",
        f"s = torch.where({ones}.tril(2), s, -math.inf)",
        f"{ranges}; s = s.masked_fill(j > i, torch.finfo(s.dtype).min)",
        f"{ranges}; s = s.masked_fill((j > i + 1) | (j < i - 2), -1e4)",
        "s = s + torch.full((Q, K), -math.inf, dtype=s.dtype, device=s.device).triu(1)",
    )


def _soft_cap(w):
    w.line("s = torch.tanh(s / 2.0) * 2.0", "s = 3.0 * (s * 0.5).tanh()")


def sdpa(w):
    """Calls of scaled_dot_product_attention. Sometimes two layers read one mask."""
    w.sizes(B=2, N=3, G=3, Q=7, K=9, D=8, E=5)
    w.numbers["E"] = w.numbers[w.one("E", "D", "D")]
    if w.sometimes(5):  # several blocks, and a ragged one
        w.numbers |= {"G": 1, "Q": 35, "K": 70}
    batch = w.one("B", "B", "B", "B", "B N", "", None)  # with None there are no heads either
    grouped = w.one("", "", "enable_gqa", "repeat_kv") if batch is not None else ""
    w.numbers["H"] = w.numbers["G"] * (1 + bool(grouped))
    broadcast = w.one("", "", "", "", "q", "kv", "v") if batch else ""
    for name, heads, length, width in ("qHQD", "kGKD", "vGKE"):
        own = batch.replace("B", "1") if name in broadcast else batch
        if batch is None:
            w.tensor(name, f"{length} {width}")
        elif w.sometimes():
            w.tensor(name, f"{own} {heads} {length} {width}".strip())
        else:
            w.tensor(name, f"{own} {length} {heads}*{width}".strip())
            w.line(f"{name} = {name}.unflatten(-1, ({heads}, {width})).transpose(-2, -3)")
    for name in "kv" * (grouped == "repeat_kv"):
        w.line(
            f"{name} = {name}.repeat_interleave(2, dim=-3)",
            f"{name} = {name}.unsqueeze(-3).expand(*{name}.shape[:-2], 2, -1, -1).flatten(-4, -3)",
        )
    shapes = ["Q K", "1 K"] + ["H Q K"] * (batch is not None)
    shapes += [f"{batch} 1 1 K", f"{batch} 1 Q K", f"{batch} H Q K"] * bool(batch)
    settings = [w.one(None, None, "scale=0.3", "scale=-0.25", "scale=0.0"), w.one(None, None, "dropout_p=0.0")]
    settings += ["enable_gqa=True"] * (grouped == "enable_gqa")
    if write_mask := w.one(None, _boolean_mask, _boolean_mask, _added_mask, _added_mask, _learned_bias):
        write_mask(w, shapes)
        settings.insert(0, w.one("mask", "attn_mask=mask"))
    elif w.sometimes():
        settings.append("is_causal=True")
    rest = ", ".join(filter(None, ["k", "v", *settings]))
    w.line(f"y = sdpa(q, {rest})")
    if w.numbers["E"] == w.numbers["D"] and w.sometimes(4):
        w.line(f"y = sdpa(y, {rest})", f"y = y + sdpa(q + y, {rest})")
    w.line("return y", "return y * 2.0", *["return y.transpose(-2, -3).flatten(-2)"] * (batch is not None))


def _boolean_mask(w, shapes):
    """Data, a band or both. Each may leave a row without a key."""
    ranges = "i = torch.arange(Q, device=q.device)[:, None]; j = torch.arange(K, device=q.device)"
    ones = "torch.ones(Q, K, dtype=torch.bool, device=q.device)"
    kind = w.one("data", "data", "band", "both")
    if kind != "data":
        w.line(
            f"mask = {ones}.tril()",
            f"mask = ~{ones}.triu(-1)",
            f"{ranges}; mask = j <= i + 2",
            f"{ranges}; mask = (j < i) & (i - j < 4)",
        )
    if kind != "band":
        w.tensor("keep", w.one(*shapes), w.one("keep", "gaps", "blocks"))
        keep = w.one("keep", "keep", "~keep", "keep.expand(*keep.shape[:-2], Q, K)")
        w.line(f"mask = mask & {keep}" if kind == "both" else f"mask = {keep}")


def _added_mask(w, shapes):
    """Of the finite numbers only a moderate one may fill a row, since float64 would not lose the scores in it."""
    if w.sometimes(3):
        w.tensor("mask", w.one(*shapes), f"{w.one('gaps', 'blocks')} added")
        return
    if w.sometimes():
        _boolean_mask(w, shapes)
        low = w.one("-math.inf", "-math.inf", "-9.0")
    else:
        w.line(f"mask = {w.tensor('keep', w.one(*shapes), 'keep')}")
        low = w.one("torch.finfo(q.dtype).min", "-1e4")
    w.line(
        f"mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, {low})",
        f"mask = torch.where(mask, q.new_zeros(()), {low})",
        *["mask = mask.to(q.dtype)"] * (low == "-9.0"),
    )


def _learned_bias(w, shapes):
    w.tensor("bias", w.one(*shapes))
    if w.sometimes():
        w.line("mask = bias", "mask = bias * 0.5")
    elif w.sometimes():
        _boolean_mask(w, shapes)
        w.line("mask = torch.where(mask, bias, -math.inf)", "mask = bias.masked_fill(~mask, -math.inf)")
    else:
        _added_mask(w, shapes)
        w.line(f"mask = {w.plus('mask', 'bias')}")


def attention_layers(w):
    """Triangle or MSA attention, from its norm to its residual."""
    w.sizes(B=2, N=5, C=16, H=3, D=8)
    w.tensor("x", "B N N C")
    transposed = w.one("", "", "before", "after")
    source = w.one("x.transpose(1, 2)", "x.permute(0, 2, 1, 3).contiguous()") if transposed == "before" else "x"
    w.line(f"z = {_norm(w, source, 'C', 'n')}", f"z = F.rms_norm({source}, [C], eps=0.01)")
    w.line("z = z.transpose(1, 2)" * (transposed == "after"))
    packed = w.sometimes(3)
    if packed:
        w.line(f"a = {_linear(w, 'z', 'a', '3*H*D C')}")
        w.line("q, k, v = a.chunk(3, -1)", "q, k, v = a.unflatten(-1, (H * D, 3)).unbind(-1)")
    for name in "qkv":
        w.line("" if packed else f"{name} = {_linear(w, 'z', name, 'H*D C')}")
        w.line(f"{name} = {name}.{w.one('unflatten(-1, (H, D))', 'reshape(B, N, N, H, D)')}.transpose(2, 3)")
    w.line("", "q = q * 0.4", "k = k / 2.5", *["q /= 3.0"] * (not packed))
    biases = [f"(({w.tensor('keep', 'B N 1 1 N', 'keep')}).to(q.dtype) - 1) * 1e4"] if w.sometimes() else []
    if normed := w.one("z", "z", "", "pairs"):
        if normed == "pairs":
            w.line(f"pairs = {_norm(w, w.tensor('u', 'B N N C'), 'C', 'u')}")
        order = w.one("0, 3, 1, 2", "0, 3, 2, 1")
        w.line(f"bias = ({_linear(w, normed, 'p', 'H C')}).permute({order})[:, None]")
        biases.append("bias")
    if w.sometimes(3):
        w.line(f"o = sdpa(q, k, v, {' + '.join(biases) or None})")
    else:
        w.line("s = q @ k.mT", "s = torch.einsum('...qd,...kd->...qk', q, k) * 0.3")
        for bias in biases:
            w.line(f"s = s + {bias}", f"s += {bias}")
        w.line("o = s.softmax(-1) @ v")
    w.line(f"g = {_sigmoid(w, _linear(w, 'z', 'g', 'H*D C'))}")
    w.line(
        f"o = {w.times('o.transpose(2, 3).flatten(-2)', 'g')}",
        f"o = ({w.times('o.transpose(2, 3)', 'g.unflatten(-1, (H, D))')}).flatten(-2)",
    )
    w.line(f"y = {_linear(w, 'o', 'o', 'C H*D')}")
    w.line("y = y.transpose(1, 2)" * bool(transposed))
    if w.sometimes(4):
        w.line(f"y = y * {w.tensor('kept', 'B 1 N C', 'keep')}")
    w.line("return y", f"return {w.plus('x', 'y')}", f"return {w.plus('x', 'y')}")


def trimul(w):
    w.sizes(B=2, N=5, C=16, H=8)
    w.tensor("x", "B N N C")
    w.line("", "", "", "x = x * 1e-9")
    w.line(f"z = {_norm(w, 'x', 'C', 'n')}")
    if w.sometimes(3):
        w.line(f"ab = {w.times(_linear(w, 'z', 'p', '2*H C'), _sigmoid(w, _linear(w, 'z', 'g', '2*H C')))}")
        w.line("a, b = ab.chunk(2, -1)", "a = ab[..., :H]; b = ab[..., H:]", "a = ab[..., 0::2]; b = ab[..., 1::2]")
    else:
        for side in "ab":
            if w.sometimes(4):
                w.line(f"{side} = F.glu({_linear(w, 'z', side, '2*H C')}, -1)")
                continue
            gate = _sigmoid(w, _linear(w, "z", f"g{side}", "H C"))
            w.line(f"{side} = {w.times(_linear(w, 'z', side, 'H C'), gate)}")
    if kind := w.one("", "fraction", "keep"):
        w.tensor("mask", "B N N", kind)
        if kind == "fraction":  # from 1 down to far below fp16's range
            w.line("", "", "mask = (mask / 1.5) ** 60")
        for side in w.one("ab", "a"):
            selecting = [f"{side} = {side}.masked_fill(~mask[..., None], 0.0)"] * (kind == "keep")
            w.line(f"{side} = {w.times(side, w.one('mask[..., None]', 'mask.unsqueeze(3)'))}", *selecting)
    w.line(
        "t = torch.einsum('bikc,bjkc->bijc', a, b)",
        "t = torch.einsum('...kic,...kjc->...ijc', a, b)",
        "t = torch.einsum('bikc,bjkc->bijc', a.float(), b.float()).to(a.dtype)",
        "t = (a.permute(0, 3, 1, 2) @ b.permute(0, 3, 2, 1)).permute(0, 2, 3, 1)",
        "t = torch.matmul(a.movedim(3, 1).mT, b.movedim(3, 1)).movedim(1, 3)",
        "t = torch.bmm(a.movedim(3, 1).flatten(0, 1), b.movedim(3, 1).flatten(0, 1).transpose(1, 2))"
        "; t = t.view(B, H, N, N).permute(0, 2, 3, 1)",
    )
    w.line(f"t = {_norm(w, 't', 'H', 'm')}")
    gate = w.one("last", "first", "none")
    if gate == "first":
        w.line(f"t = {w.times('t', _sigmoid(w, _linear(w, 'z', 'h', 'H C')))}")
    w.line(f"y = {_linear(w, 't', 'o', 'C H')}")
    if gate == "last":
        w.line(f"y = {w.times('y', _sigmoid(w, _linear(w, 'z', 'h', 'C C')))}")
    _tail(w, "B 1 N C", "B N 1 1")


def mlp(w):
    w.sizes(B=2, N=5, L=3, C=16, H=24)
    w.tensor("x", "B N L C")
    squares = "x.float().pow(2).mean(-1, keepdim=True)"
    rms = "z = F.rms_norm(x, [C], eps=0.01)", f"z = (x * ({squares} + 0.01).rsqrt()).to(x.dtype)"
    w.line(*[f"z = {_norm(w, 'x', 'C', 'n')}"] * 3, *rms, "z = x")
    gated = w.one("", "apart", "packed")
    if gated == "packed":
        w.line(f"uv = {_linear(w, 'z', 'u', '2*H C')}")
        w.line("u, v = uv.chunk(2, -1)", "v, u = uv.split(H, -1)", "u = uv[..., 0::2]; v = uv[..., 1::2]")
    else:
        w.lines += [f"{name} = {_linear(w, 'z', name, 'H C')}" for name in ("uv" if gated else "u")]
    w.line(
        "h = u.relu()",
        "h = F.silu(u)",
        "h = u * u.sigmoid()",
        "h = torch.sigmoid(u)",
        "h = F.gelu(u)",
        "h = F.gelu(u.float(), approximate='tanh').to(u.dtype)",
        "h = u * 0.5 * (1.0 + torch.erf(u / math.sqrt(2)))",
        "h = 0.5 * u * (1.0 + (math.sqrt(2 / math.pi) * (u + 0.044715 * u**3)).tanh())",
    )
    if gated:
        w.line(f"h = {w.times('h', 'v')}")
    w.line(f"y = {_linear(w, 'h', 'd', 'C H')}")
    _tail(w, "B N L 1", "B 1 L C", "B 1 1 1", "C")


def _tail(w, *factors):
    """What follows the update y. A factor may have any of these shapes."""
    if w.sometimes(3):
        kept = w.tensor("kept", w.one(*factors), w.one("fraction", "keep"))
        w.line(f"y = {w.times('y', kept)}", f"y = y / 0.8 * {kept}")
    w.line("return y", f"return {w.plus('x', 'y')}", f"return {w.plus('x', 'y')}", "r = x * 2.0; r += y; return r")


def _sigmoid(w, x):
    return w.one(f"({x}).sigmoid()", f"torch.sigmoid({x})", f"({x}).sigmoid_()")


def _linear(w, x, name, shape):
    weight = w.tensor(f"w{name}", shape, "weight")
    product = w.one(f"F.linear({x}, {weight})", f"{x} @ {weight}.T", f"torch.einsum('bijc,dc->bijd', {x}, {weight})")
    if not w.sometimes(3):
        return product
    bias = w.tensor(f"b{name}", shape.split()[0])
    return w.one(f"F.linear({x}, {weight}, {bias})", f"{product} + {bias}")


def _norm(w, x, width, name):
    affine = "".join(f", {w.tensor(part + name, width)}" for part in w.one("", "w", "wb"))
    return w.one(f"F.layer_norm({x}, [{width}]{affine})", f"torch.layer_norm({x}, [{width}]{affine}, eps=0.01)")


def conv1d(w):
    w.sizes(B=2, G=6, L=11, W=3)
    members, dilation = w.one(1, 1, 2), w.one(1, 1, 2)
    w.numbers |= {"C": w.numbers["G"] * members, "R": (w.numbers["W"] - 1) * dilation}
    stored = w.one("B C L", "B L C", "B L 3*C")
    w.tensor("x", stored)
    if stored == "B L C":
        w.line("x = x.transpose(1, 2)", "x = x.permute(0, 2, 1).contiguous()")
    elif stored == "B L 3*C":
        w.line("x = x[..., C : 2 * C].mT", "a, b, x = x.mT.chunk(3, 1); x = a * x")
    if members == 1 and w.sometimes():
        w.tensor("w", "C W", "weight")
        w.line("w = w.unsqueeze(1)", "w = w.flip(1)[:, None]")
    else:
        w.tensor("w", f"C {members} W", "weight")
    bias = w.one("none", "inside", "after")
    if bias != "none":
        w.tensor("bias", "C")
    rest = "w" + ", bias" * (bias == "inside") + ", groups=G" + ", dilation=2" * (dilation == 2)
    w.line(
        f"y = F.conv1d(F.pad(x, (R, 0)), {rest})",
        f"y = F.conv1d(x, {rest}, padding=R)[..., :L]",
        f"y = F.conv1d(x, {rest}, padding=R)[:, :, :-R]",
        f"y = F.conv1d(torch.cat([x.new_zeros(B, C, R), x], 2), {rest})",
        f"y = F.conv1d(x, {rest}, padding='same')",
        f"y = torch.conv1d(F.pad(x, (R + 1, -1)), {rest})",
        f"y = F.conv1d(F.pad(x, (1, R - 1)), {rest})",
    )
    if bias == "after":
        w.line(f"y = {w.plus('y', 'bias[:, None]')}", "y = y + bias.view(1, -1, 1)")
    w.line("", "y = F.silu(y)", "y = y * y.sigmoid()", "y = F.silu(y.float()).to(x.dtype)")
    if w.sometimes(4):
        longer = w.sometimes(3)
        w.tensor("out", "B L+2 C" if longer else "B L C", "fraction", written=True)
        w.line(*["out[:, 2:] = y.mT"] if longer else ["out.copy_(y.transpose(1, 2))", "out[...] = y.mT"])
        w.line("return out", "return out * 2")
    else:
        w.line("return y", "return y.transpose(1, 2)", "return y.mT.contiguous()", "return y.mT.cumsum(2)")


def var_mean(w):
    w.sizes(B=3, L=7, C=5, E=6)
    w.tensor("x", "B L C E", w.one("", "far"))
    w.line("", "x = x.transpose(1, 3)", "x = x[:, 1:]", "x = x.float()", "x = x.permute(2, 0, 3, 1).contiguous()")
    dims = w.one("-1", "0", "1", "(0, 2)", "(1, 2, 3)", "(-1, 1)", "None")
    keep = w.one("", ", keepdim=True")
    spread, rest = w.one("var", "std"), f"dim={dims}{keep}" + w.one("", ", correction=0", ", unbiased=False")
    w.line(
        f"s, m = torch.{spread}_mean(x, {rest})",
        f"s = x.{spread}({rest}); m = x.mean(dim={dims}{keep})",
        f"m = torch.mean(x, dim={dims}); s = torch.{spread}(x, {rest})",
        f"m = x.mean(dim={dims}, keepdim=True); u = m * 2.0; s = x.{spread}({rest}); m = m + u",
    )
    w.line("return s, m", "return m, (s + 0.1).rsqrt()", "return s.flatten() + m.flatten()")


def segments(w):
    w.sizes(B=2, L=11, C=6, T=5)
    rows, batch = w.one(("", ""), (":, ", "B "))
    style = w.one("in place", "assigned", "cat", "gathered")
    w.tensor("x", f"{batch}L C", written=True)
    gates = w.sometimes()
    other = w.tensor("u", f"{batch}L C") if gates else w.tensor("shift", "T C", "float32")
    w.tensor("scale", "T C", "float32")
    if not gates and w.sometimes(3):
        weight = w.tensor("w", "C")
        w.line(f"x = F.rms_norm(x, [C], {weight}, 0.01)", f"x = F.layer_norm(x, [C], {weight}, eps=0.01)")

    def vector(table, row, template="{}"):
        return f"({template.format(row.format(table))}).to(x.dtype)"

    factor = w.one("1 + {}", "{}", "{} + 1.0")
    if gates:
        formula = w.one(w.plus("{x}", w.times("{u}", "{scale}")), "torch.addcmul({x}, {u}, {scale})")
    else:
        formula = w.plus(w.times("{x}", "{scale}"), "{u}")

    def filled(template, cut, row):
        second = other + cut if gates else vector(other, row)
        return template.format(x=f"x{cut}", u=second, scale=vector("scale", row, factor))

    if style == "gathered":
        w.tensor("index", "L", "index")
        row = w.one("{}[index]", "{}.index_select(0, index)", "F.embedding(index, {})")
        w.line(f"return {filled(formula.replace('torch.addcmul({x}, ', '{x} + torch.mul('), '', row)}")
        return
    spans = w.one([(":1", 2), ("1:3", 0), ("3:", 3)], [("0:2", 1), ("2:L", 3)], [(":-2", 3), ("-2:", 1)])
    pieces = [(f"[{rows}{span}]", f"{{}}[{row}]") for span, row in spans]
    if style == "cat":
        w.line(f"return torch.cat([{', '.join(filled(formula, *piece) for piece in pieces)}], -2)")
    elif style == "assigned":
        w.line("y = torch.empty_like(x)", "y = torch.zeros_like(x)")
        w.lines += [f"y{cut} = {filled(formula, cut, row)}" for cut, row in pieces]
        w.line("return y")
    else:
        w.line("", "", "x = x.clone()", "x = x * 2")
        updates = ["{x}.addcmul_({u}, {scale})", "{x} += {scale} * {u}"] if gates else ["{x}.mul_({scale}).add_({u})"]
        update = w.one(*updates)
        w.lines += [filled(update, *piece) for piece in pieces]
        w.line("return x", "return x.neg()")


_WRITERS = attention, sdpa, attention_layers, trimul, conv1d, var_mean, segments, mlp
SPELLINGS = {write.__name__: write for write in _WRITERS}
PATTERN_OF = {name: name for name in SPELLINGS} | dict.fromkeys(["sdpa", "attention_layers"], "attention")
