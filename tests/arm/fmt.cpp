// fmt's library, made from its headers. Its header-only mode would compile all this again for each file.
#include <fmt/format-inl.h>

// Those that the headers expect to find here.
template void fmt::detail::vformat_to(buffer<char>&, string_view, format_args, locale_ref);
template char fmt::detail::decimal_point_impl<char>(locale_ref);
template fmt::detail::thousands_sep_result<char> fmt::detail::thousands_sep_impl<char>(locale_ref);
template fmt::detail::dragonbox::decimal_fp<float> fmt::detail::dragonbox::to_decimal(float) noexcept;
template fmt::detail::dragonbox::decimal_fp<double> fmt::detail::dragonbox::to_decimal(double) noexcept;
