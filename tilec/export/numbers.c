/* ---- The language's arithmetic, where C's differs ---- */

/* Division rounds down, and by zero gives 0. */
static int64_t tilec_floordiv(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return b ? (int64_t)(0 - (uint64_t)a) : 0;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t tilec_mod(int64_t a, int64_t b) {
    return b ? (int64_t)((uint64_t)a - (uint64_t)tilec_floordiv(a, b) * (uint64_t)b) : 0;
}

static int64_t tilec_cdiv(int64_t a, int64_t b) { return tilec_floordiv(a, b) + (tilec_mod(a, b) != 0); }
static uint64_t tilec_unsigned_floordiv(uint64_t a, uint64_t b) { return b ? a / b : 0; }
static uint64_t tilec_unsigned_mod(uint64_t a, uint64_t b) { return b ? a % b : 0; }
static uint64_t tilec_unsigned_cdiv(uint64_t a, uint64_t b) { return b ? a / b + (a % b != 0) : 0; }
static int64_t tilec_min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t tilec_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* A shift by the width or more, or by a negative amount, shifts everything out. */
static uint64_t tilec_shl(uint64_t a, uint64_t by) { return by < 64 ? a << by : 0; }
static int64_t tilec_shr(int64_t a, uint64_t by) { return a >> (by < 64 ? by : 63); }
static uint64_t tilec_unsigned_shr(uint64_t a, uint64_t by) { return by < 64 ? a >> by : 0; }

/* Float to integer truncates, saturates, and turns NaN into 0. */
static int64_t tilec_truncate(double x, int64_t low, int64_t high) {
    return x != x ? 0 : x <= (double)low ? low : x >= (double)high ? high : (int64_t)x;
}

static uint64_t tilec_unsigned_truncate(double x, uint64_t high) {
    return x != x || x <= 0 ? 0 : x >= (double)high ? high : (uint64_t)x;
}

static uint32_t tilec_f32_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
static uint64_t tilec_f64_bits(double x) { uint64_t bits; memcpy(&bits, &x, 8); return bits; }
static float tilec_f32_of(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static double tilec_f64_of(uint64_t bits) { double x; memcpy(&x, &bits, 8); return x; }

/* Of the two doubles beside an inexact sum, the odd one: it is no tie for a later rounding. */
static double tilec_sum_to_odd(double a, double b) {
    double sum = a + b, of_b = sum - a, lost = (a - (sum - of_b)) + (b - of_b);
    return fabs(lost) > 0 && !(tilec_f64_bits(sum) & 1) ? nextafter(sum, copysign(INFINITY, lost)) : sum;
}

/* A narrow float is held as its bits. The codes here have no sign, and no padding. */
typedef struct {
    int exponent_bits, fraction_bits, padding_bits;
    uint32_t largest, infinity, nan; /* `infinity` is 0 where there is none */
    bool saturates;
} tilec_format;

static tilec_format tilec_format_of(int exponent_bits, int fraction_bits, int padding_bits) {
    uint32_t top = ((1u << exponent_bits) - 1) << fraction_bits, quiet = 1u << (fraction_bits - 1);
    tilec_format format = {exponent_bits, fraction_bits, padding_bits, top - 1, top, top | quiet, false};
    format.saturates = exponent_bits + fraction_bits < 8;
    if (exponent_bits == 4) format.largest = 0x7e, format.infinity = 0, format.nan = 0x7f;
    return format;
}

#define TILEC_TF32 tilec_format_of(8, 10, 13)
#define TILEC_F16 tilec_format_of(5, 10, 0)
#define TILEC_BF16 tilec_format_of(8, 7, 0)
#define TILEC_F8E4M3 tilec_format_of(4, 3, 0)
#define TILEC_F8E5M2 tilec_format_of(5, 2, 0)

/* The nearest code to a magnitude, ties to even; it may lie past `largest`. A long double holds any
 * 64-bit integer, so nothing is rounded twice. */
static uint32_t tilec_nearest(long double magnitude, tilec_format format) {
    int least = 2 - (1 << (format.exponent_bits - 1)), exponent;
    if (magnitude >= 0x1p128L) return format.largest + 1;
    exponent = magnitude < ldexpl(1, least) ? least : ilogbl(magnitude);
    return ((uint32_t)(exponent - least) << format.fraction_bits) +
           (uint32_t)rintl(ldexpl(magnitude, format.fraction_bits - exponent));
}

static uint32_t tilec_narrow(long double x, tilec_format format) {
    uint32_t code = x != x ? format.nan : tilec_nearest(fabsl(x), format);
    if (x == x && code > format.largest) code = format.saturates ? format.largest : format.infinity;
    if (signbit(x)) code |= 1u << (format.exponent_bits + format.fraction_bits);
    return code << format.padding_bits;
}

static float tilec_widen(uint32_t bits, tilec_format format) {
    int width = format.exponent_bits + format.fraction_bits, bias = (1 << (format.exponent_bits - 1)) - 1;
    uint32_t code = bits & ((1u << width) - 1), one = 1u << format.fraction_bits;
    int exponent = (int)(code >> format.fraction_bits);
    float magnitude = code == format.infinity ? INFINITY : NAN;
    if (format.exponent_bits == 8) return tilec_f32_of(bits << (31 - width - format.padding_bits));
    if (code <= format.largest)
        magnitude = ldexpf((float)(exponent ? one + code % one : code),
                           (exponent ? exponent : 1) - bias - format.fraction_bits);
    return bits >> width ? -magnitude : magnitude;
}

/* An argument is rounded to its type, but must not overflow it. */
static uint32_t tilec_narrow_argument(tilec_call *call, const char *name, float x, tilec_format format) {
    if (isinf(x) ? !format.infinity : x == x && tilec_nearest(fabsf(x), format) > format.largest)
        tilec_fail(call, TILEC_ERROR_ARGUMENT, "the type of `%s` cannot hold %g", name, (double)x);
    return tilec_narrow(x, format);
}

/* Shapes and strides must not wrap. */
static bool tilec_is_modest(tilec_call *call, double estimate) {
    if (fabs(estimate) < 0x1p62) return true;
    tilec_fail(call, TILEC_ERROR_ARGUMENT, "these sizes and strides are too large for any memory");
    return false;
}

static int64_t tilec_plus(tilec_call *call, int64_t a, int64_t b) {
    return tilec_is_modest(call, (double)a + (double)b) ? a + b : 0;
}

static int64_t tilec_times(tilec_call *call, int64_t a, int64_t b) {
    return tilec_is_modest(call, (double)a * (double)b) ? a * b : 0;
}

static int64_t tilec_signed(tilec_call *call, uint64_t a) {
    return tilec_is_modest(call, (double)a) ? (int64_t)a : 0;
}

static int64_t tilec_round_up(int64_t a, int64_t multiple) { return tilec_cdiv(a, multiple) * multiple; }
