// RUN: tilec opt %s -p prefetch-loads | filecheck %s

// The bias fits in registers beside the sums, and the residual does not.
// CHECK-LABEL: func.func @residual(
// CHECK:       tile.load %bias
// CHECK:       sm.prefetch %skip
// CHECK:       sm.mma
// CHECK:       tile.load %skip
!f32_128x256 = !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
func.func @residual(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %bias: !tile.tensor<bf16["N"] unit 0 align 16 mappable>, %skip: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "bias", "skip", "c", "M", "K", "N"], target = "sm_90a"} {
  %most_blocks = tile.constant value="536870912" : i64
  %c64 = tile.constant value="64" : i64
  %c256 = tile.constant value="256" : i64
  %c128 = tile.constant value="128" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c256) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%0, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  %5 = tile.map min(%3, %most_blocks) : i64
  tile.stage blocks(%4) label="residual" warps=8 resident=1 {
    %a_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    %b_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 256] swizzle 128>
    %staging = sm.staging : !sm.shared<u8[8, 2, 16, 128] swizzle 128>
    sm.open_channels
    sm.await_launch
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %6 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %7 = %6 to %5 step %blocks : i64 {
      %m = tile.map urem(%7, %0) : i64
      %n = tile.map udiv(%7, %0) : i64
      %8 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %8 low=0 high=268435456 divisor=1 : i64
      %9 = tile.map add(%m_start, %c128) : i64
      %m_stop = tile.map min(%9, %M_1) : i64
      %10 = tile.map sub(%m_stop, %m_start) : i64
      %m_length = tile.assume %10 low=1 high=128 divisor=1 : i64
      %11 = tile.map mul(%n, %c256) : i64
      %n_start = tile.assume %11 low=0 high=268435456 divisor=1 : i64
      %12 = tile.map add(%n_start, %c256) : i64
      %n_stop = tile.map min(%12, %N_1) : i64
      %13 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %13 low=1 high=256 divisor=1 : i64
      %14 = tile.map cast(%m_start) : i32
      %15 = tile.map cast(%n_start) : i32
      %acc = tile.constant value="0.0" : !f32_128x256
      %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!f32_128x256) : i64 {
        %16 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %16 low=0 high=268435456 divisor=1 : i64
        %17 = tile.map cast(%k_start) : i32
        sm.fetch %a_1, %a starts(%14, %17) axes=[0, 1]
        %a_slot = sm.take %a_1 : !sm.shared<bf16[128, 64] swizzle 128>
        sm.fetch %b_1, %b starts(%17, %15) axes=[0, 1]
        %b_slot = sm.take %b_1 : !sm.shared<bf16[64, 256] swizzle 128>
        %18 = sm.mma %a_slot, %b_slot addend(%acc_2) contracted=[1, 0] : !f32_128x256
        %acc_3 = sm.await values(%18) pending=0 : !f32_128x256
        sm.release %b_1
        sm.release %a_1
        scf.yield %acc_3 : !f32_128x256
      }
      %bias_tile = tile.load %bias, %zero_bf16 starts(%n_start) steps(%c1) lengths(%c1, %n_length) axes=[1] vector=2 : !tile.tile<bf16[1, 256], "-, r2 t4:1 r32">
      %19 = tile.map cast(%bias_tile) : !tile.tile<f32[1, 256], "-, r2 t4:1 r32">
      %20 = tile.map add(%acc_1, %19) : !f32_128x256
      %skip_tile = tile.load %skip, %zero_bf16 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] vector=8 : !tile.tile<bf16[128, 256], "t8:4 r2 t8:32, r8 t4:1 r8">
      %21 = sm.convert %skip_tile : !tile.tile<bf16[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
      %22 = tile.map cast(%21) : !f32_128x256
      %23 = tile.map add(%20, %22) : !f32_128x256
      %24 = tile.map cast(%23) : !tile.tile<bf16[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
      sm.store_async %24, %staging, %c starts(%14, %15) axes=[0, 1]
    } {grid}
    sm.drain_stores %staging
  }
  func.return
}

// -----

// The labels are loaded before the row's reductions, behind a prefetch of logits.
// CHECK-LABEL: func.func @cross_entropy(
// CHECK:       sm.prefetch %logits
// CHECK:       tile.load %labels
// CHECK:       tile.reduce
!f32_1x57344 = !tile.tile<f32[1, 57344], "-, r4 t512:1 r28">
!i64_1x57344 = !tile.tile<i64[1, 57344], "-, r4 t512:1 r28">
!bool_1x57344 = !tile.tile<bool[1, 57344], "-, r4 t512:1 r28">
func.func @cross_entropy(%logits: !tile.tensor<bf16["M", "V"] unit 1 align 2>, %labels: !tile.tensor<i32["M"] unit 0 align 16 mappable>, %loss: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %lse: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64, %V: i64) attributes {names = ["logits", "labels", "loss", "lse", "M", "V"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %log2e = tile.constant value="1.4426950408889634" : f32
  %ln2 = tile.constant value="0.6931471824645996" : f32
  %zero_i32 = tile.constant value="0" : i32
  %zero_f32 = tile.constant value="0.0" : f32
  %inf = tile.constant value="inf" : f32
  %neg_inf = tile.constant value="-inf" : f32
  %c4 = tile.constant value="4" : i64
  %c57341 = tile.constant value="57341" : i64
  %c3 = tile.constant value="3" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %V_1 = tile.assume %V low=49153 high=57344 divisor=1 : i64
  %0 = tile.map mul(%M_1, %c4) : i64
  %1 = tile.map le(%V_1, %c57341) : i1
  tile.stage blocks(%0) label="cross_entropy" warps=16 cluster=4 {
    %2 = sm.stride %logits axis=0 : i64
    %block = sm.query what="block" : i64
    %m = tile.map min(%block, %M_1) : i64
    %m_start = tile.assume %m low=0 high=268435456 divisor=1 : i64
    %3 = tile.map mul(%m_start, %2) : i64
    %4 = tile.map and(%3, %c3) : i64
    %5 = tile.map select(%1, %4, %c0) : i64
    %6 = tile.map neg(%5) : i64
    %7 = tile.map add(%V_1, %5) : i64
    %logits_tile = tile.load %logits, %zero_bf16 starts(%m_start, %6) steps(%c1, %c1) lengths(%c1, %7) axes=[0, 1] vector=4 : !tile.tile<bf16[1, 57344], "-, r4 t512:1 r28">
    %8 = tile.map cast(%logits_tile) : !f32_1x57344
    %9 = tile.iota axis=1 : !i64_1x57344
    %10 = tile.map lt(%9, %7) : !bool_1x57344
    %11 = tile.iota axis=1 : !i64_1x57344
    %12 = tile.map ge(%11, %5) : !bool_1x57344
    %13 = tile.map and(%10, %12) : !bool_1x57344
    %14 = tile.map select(%13, %8, %neg_inf) : !f32_1x57344
    %15 = tile.reduce %14 kind="max" axis=1 : !tile.tile<f32[1, 1], "-, -">
    %top = tile.view %15 axes=[0] : !tile.tile<f32[1], "-">
    %16 = tile.view %15 axes=[0, -1] : !tile.tile<f32[1, 1], "-, -">
    %17 = tile.map sub(%8, %16) : !f32_1x57344
    %18 = tile.map mul(%17, %log2e) : !f32_1x57344
    %19 = tile.map exp2(%18) : !f32_1x57344
    %20 = tile.iota axis=1 : !i64_1x57344
    %21 = tile.map lt(%20, %7) : !bool_1x57344
    %22 = tile.iota axis=1 : !i64_1x57344
    %23 = tile.map ge(%22, %5) : !bool_1x57344
    %24 = tile.map and(%21, %23) : !bool_1x57344
    %25 = tile.map select(%24, %19, %zero_f32) : !f32_1x57344
    %26 = tile.reduce %25 kind="add" axis=1 : !tile.tile<f32[1, 1], "-, -">
    %27 = tile.view %26 axes=[0] : !tile.tile<f32[1], "-">
    %28 = tile.map log2(%27) {smooth} : !tile.tile<f32[1], "-">
    %29 = tile.map mul(%28, %ln2) : !tile.tile<f32[1], "-">
    %labels_tile = tile.load %labels, %zero_i32 starts(%m_start) steps(%c1) lengths(%c1) axes=[0] vector=1 : !tile.tile<i32[1], "-">
    %30 = tile.map ge(%labels_tile, %zero_i32) : !tile.tile<bool[1], "-">
    %31 = tile.map cast(%labels_tile) : !tile.tile<i64[1], "-">
    %32 = tile.map ge(%31, %c0) : !tile.tile<bool[1], "-">
    %33 = tile.map lt(%31, %V_1) : !tile.tile<bool[1], "-">
    %34 = tile.map and(%32, %33) : !tile.tile<bool[1], "-">
    %35 = tile.iota axis=0 : !tile.tile<i64[1], "-">
    %36 = tile.map add(%m_start, %35) : !tile.tile<i64[1], "-">
    %37 = tile.map lt(%36, %M_1) : !tile.tile<bool[1], "-">
    %38 = tile.map and(%37, %34) : !tile.tile<bool[1], "-">
    %39 = tile.iota axis=0 : !tile.tile<i64[1], "-">
    %40 = tile.map add(%m_start, %39) : !tile.tile<i64[1], "-">
    %logits_tile_1 = tile.load %logits, %zero_bf16 starts(%40, %31) steps(%c1, %c1) lengths(%c1) mask(%38) axes=[-1, -1] : !tile.tile<bf16[1], "-">
    %41 = tile.map cast(%logits_tile_1) : !tile.tile<f32[1], "-">
    %42 = tile.map sub(%top, %41) : !tile.tile<f32[1], "-">
    %43 = tile.map add(%42, %29) : !tile.tile<f32[1], "-">
    %44 = tile.map select(%30, %43, %zero_f32) : !tile.tile<f32[1], "-">
    tile.store %loss, %44 starts(%m_start) steps(%c1) lengths(%c1) axes=[0] vector=1
    %45 = tile.map abs(%top) : !tile.tile<f32[1], "-">
    %46 = tile.map eq(%45, %inf) : !tile.tile<bool[1], "-">
    %47 = tile.map add(%top, %29) : !tile.tile<f32[1], "-">
    %48 = tile.map select(%46, %top, %47) : !tile.tile<f32[1], "-">
    tile.store %lse, %48 starts(%m_start) steps(%c1) lengths(%c1) axes=[0] vector=1
  }
  func.return
}
